import json
from dataclasses import replace

import msgspec
import numpy as np

from reprotrack.report.plain import jsonable, strict_json
from reprotrack.results.public_comparison import PublicComparison, public_comparison
from tests.support.made_up_runs import LOSS, PARAMETER, VALIDATION, changed, compare, training, values


def test_the_json_of_a_comparison_decodes_to_its_type_again():
    with_nan = changed(training(), 2, LOSS, lambda _: np.float32("nan"))
    with_nan[1].append((VALIDATION, values(7)))
    ranks = {"0": with_nan, "1": changed(training(), 3, PARAMETER)}
    found = public_comparison(compare({"0": training(), "1": training()}, ranks))
    assert found.one_sided and found.replicas and found.first_divergence.values_nonfinite == 1

    decoded = msgspec.json.decode(strict_json(found), type=PublicComparison)
    assert decoded.growth[2].candidate_loss == "nan"
    assert decoded.first_divergence == replace(found.first_divergence, relative_error="nan")
    assert jsonable(decoded) == json.loads(strict_json(found))

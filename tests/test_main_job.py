"""train.py, recorded through Hydra and compared, as in the README."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import reprotrack
from tests.support.commands import ROOT, environment, python, reprotrack_json, write


def train(out, *overrides, env=None):
    options = ["+reprotrack=on", f"reprotrack.out={out}", "reprotrack.mlflow=off"] if out else []
    return python(ROOT / "train.py", "device=cpu", "model=revblock", "steps=3", *overrides, *options, env=env).stdout


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main") / "base"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.parent)
        return folder, train(folder)


def test_recording_changes_no_bit_and_two_runs_are_identical(base):
    folder, output = base
    assert train(None) == train("again") == output
    assert reprotrack_json("compare", folder, "again", code=0)["verdict"] == "identical"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "env", "cause", "phases"),
    [
        (["optim.lr=0.02"], None, "config.optim.lr", ["parameter"]),
        (["seed=1"], None, "config.seed", ["init"]),
        (["numerics.dtype=float64"], None, "config.numerics.dtype", ["init"]),
        ([], {"ATEN_CPU_CAPABILITY": "default"}, "env.ATEN_CPU_CAPABILITY", ["init", "input", "forward"]),
    ],
)
def test_a_change_is_located_and_ranked_first(base, overrides, env, cause, phases):
    if env and reprotrack.load(base[0]).facts.set_index("id").value["cpu.capability"].lower() == "default":
        pytest.skip("this CPU has no vector kernels to switch off")
    train("changed", *overrides, env=env)
    answer = reprotrack_json("compare", base[0], "changed", code=1)
    assert (answer["first_divergence"]["step"], answer["suspects"][0]["id"]) == (0, cause)
    assert answer["first_divergence"]["phase"] in phases


@pytest.mark.cuda
@pytest.mark.parametrize("model", [["model=mlp", "model.features=256", "model.hidden=256"], ["model=revblock"]])
def test_tf32_on_a_gpu_is_flagged_and_attributed_through_mlflow(model):
    from mlflow import MlflowClient

    def run(name, *overrides):
        options = ["+reprotrack=on", f"reprotrack.name={name}", "numerics.cudnn_deterministic=true"]
        done = python(ROOT / "train.py", "device=cuda", "steps=20", *model, *options, *overrides)
        print(done.stderr)
        assert "no-kernels" not in done.stderr

    run("base", "numerics.tf32=false")
    run("again", "numerics.tf32=false", "reprotrack.baseline=base")
    run("tf32", "numerics.tf32=true", "reprotrack.baseline=base")
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("reprotrack").experiment_id])
    tags = {run.info.run_name: run.data.tags for run in runs}
    assert [tags[name]["reprotrack.verdict"] for name in ("again", "tf32")] == ["identical", "diverged"]
    assert tags["tf32"]["reprotrack.suspect"] == "config.numerics.tf32"


@pytest.mark.slow
def test_the_wheel_works_in_an_empty_folder(tmp_path):
    for name in ("reprotrack", "hydra_plugins"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    shutil.rmtree("source")

    # The wheel alone goes into a new environment, which borrows this one's libraries but not its editable install.
    venv.create("env", symlinks=True)
    python("-m", "pip", "--python", "env/bin/python", "install", "--no-deps", "--no-index", *Path("dist").glob("*.whl"))
    (site,) = Path("env").glob("lib/python*/site-packages")
    write(site / "libraries.pth", "\n".join(path for path in sys.path if path and Path(path) != ROOT))
    write(
        "empty/app.py",
        """
        import hydra, reprotrack
        assert "env/lib" in reprotrack.__file__
        hydra.main(None, version_base=None)(lambda cfg: reprotrack.watch("x", cfg.x))()
        """,
    )
    script = """
        python app.py +x=1.0 +reprotrack=on reprotrack.name=base
        python app.py +x=2.0 +reprotrack=on reprotrack.name=new reprotrack.baseline=base
        reprotrack explain base new --yes --html report.html
    """
    env = environment({"PATH": f"{tmp_path}/env/bin:/usr/bin:/bin", "PYTHONPATH": None})
    done = subprocess.run(["bash", "-exc", script], cwd="empty", env=env, capture_output=True, text=True)
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    assert "CONFIRMED" in done.stdout
    assert "config.x" in Path("empty/report.html").read_text()
    assert {path.name for path in site.rglob("*.cu*")} >= {"digest.cu", "ulp.cu", "xxh3.cuh"}

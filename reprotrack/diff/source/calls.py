"""Library calls that are known not to change a run's numbers. Any other call is assumed to."""

from __future__ import annotations

import ast
import re

# Their effect is outside the process.
_OUTPUT = re.compile(
    r"print|pprint|(.*\.)?(print|pprint|echo|secho|sleep|makedirs|mkdir|touch|flush|close|write|writelines|write_text"
    r"|writerow|writerows|writeheader|dump|safe_dump|save|savez|savetxt|savefig|to_csv|to_json|set_description"
    r"|set_postfix|add_(scalars?|histogram|image|text|hparams)|log_(metrics?|params?|dict|artifacts?)|set_tags?"
    r"|debug|info|warn|warning|error|exception|critical|log|setLevel|addHandler|setFormatter|filterwarnings"
    r"|empty_cache|synchronize)|(logging|wandb|plt)\..*|gc\.collect"
)
# They only compute a value. A few (`to`, `double`) change a module in place, so none counts as a statement by itself.
_VALUE = re.compile(
    r"(.*\.)?(abs|all|any|bool|dict|divmod|enumerate|float|format|hasattr|int|isinstance|len|list|max|min|open|range"
    r"|repr|reversed|round|set|sorted|str|sum|tuple|type|vars|zip|hash|item|items|keys|values|get|getenv|join|split"
    r"|strip|rstrip|lstrip|lower|upper|title|replace|center|ljust|rjust|startswith|endswith|splitlines|encode|decode"
    r"|read|readlines|read_text|load|loads|dumps|safe_load|full_load|to_yaml|to_container|asdict|Path|resolve|exists"
    r"|is_file|isfile|isdir|basename|dirname|abspath|expanduser|with_suffix|getcwd|getpid|gethostname|time|monotonic"
    r"|perf_counter|now|strftime|isoformat|tqdm|trange|SummaryWriter|writer|DictWriter|defaultdict|deque|Counter"
    r"|mean|median|std|var|norm|sqrt|exp|pow|square|argmax|argmin|eq|isnan|isfinite|numel|size|dim|tolist|numpy|detach"
    r"|clone|cpu|flatten|stack|cat|tensor|array|floor|ceil|parameters|named_parameters|state_dict|get_last_lr"
    r"|get_num_threads|is_available|no_grad|inference_mode|ArgumentParser|parse_args|parse_known_args)"
)
# Iterating over a data loader draws from a generator, although no call shows it.
_LOADER = re.compile(r"loader|batches|sampler|iterator|(^|_)dl($|_)", re.IGNORECASE)


def dotted(node: ast.AST) -> str:
    """`torch.nn.Linear`; a part that is not a name is left empty, as in `.item`."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def is_output(name: str) -> bool:
    return bool(_OUTPUT.fullmatch(name))


def is_value(name: str) -> bool:
    return bool(_VALUE.fullmatch(name))


def iterates_loader(iterable: ast.expr) -> bool:
    if isinstance(iterable, ast.Call) and dotted(iterable.func) in ("range", "len"):
        return False
    return any(_LOADER.search(dotted(node)) for node in ast.walk(iterable))

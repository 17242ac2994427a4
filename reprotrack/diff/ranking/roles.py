"""The parts of training that a change can act on, told from the words in its name and in the code around it."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Matched against whole words of a name in snake case, so "lr" is in `base_lr` and `MultiStepLR`, not in `already`.
_VOCABULARY = {
    "seed": r"seeds?|seeded|rng|generator|random_state",
    "init": r"init|initial|initiali[sz]\w*|pretrained|load_state_dict|ckpt|checkpoint|resume|xavier|kaiming|"
    r"orthogonal|reset_parameters|gain|warm_start",
    "data": r"data|dataset|dataloader|loader|batch(?!_norm)|bs|shuffle|aug|augment\w*|sampler|transforms?|workers?|csv|"
    r"split|vocab|tokeni[sz]\w+|noise|normali[sz]e|standardi[sz]e|crop|flip|mixup|cutmix|jitter|seq_len|max_len|"
    r"max_length|pad|padding|preprocess\w*|features?|labels|targets?|inputs?|images?|samples|subset|fold|collate|"
    r"drop_last|listdir|glob|randperm|permutation|loadtxt|resize|curriculum",
    "draw": r"rand|randn|randint|random|rand_like|randn_like|randperm|multinomial|bernoulli|choice|dropout|shuffle",
    "model": r"model|net|network|arch|backbone|hidden|layers?|width|depth|dim|channels(?!_last)|blocks?|dropout|"
    r"drop_path|activation|act|linear|conv\d?d?|(batch|layer|group|rms)_?norm\w*|bn|heads?|forward|relu|gelu|silu|"
    r"tanh|approximate|embed\w*|sequential|lstm|gru|encoder|decoder|residual|pool\w*|softmax|bias|mask|causal|tie",
    "loss": r"loss|criterion|objective|smoothing|temperature|penalty|reduction|class_weights?|pos_weight|entropy|"
    r"mse|l1|l2|reg|regulari[sz]\w+|margin|ignore_index|kl|focal|huber|coef",
    "gradient": r"clip|clipping|max_norm|grad|grads|gradients?|accum\w*|scaler|backward|freeze|frozen|unfreeze|"
    r"checkpointing|detach|bucket",
    "optimizer": r"lr|learning_rate|rate|momentum|betas?|beta\d|eps|epsilon|weight_decay|wd|optim|optimi[sz]er|"
    r"adam\w*|sgd|rmsprop|adagrad|nesterov|amsgrad|foreach|fused|param_groups|ema|swa",
    "schedule": r"lr|learning_rate|sched\w*|milestones?|warmup|warm_up|gamma|(?<!weight_)decay|cosine|anneal\w*|"
    r"step_size|t_max|patience|plateau",
    "kernel": r"threads?|tf32|matmul|precision|cudnn|deterministic|benchmark|mkldnn|onednn|sdpa?|attn|attention|flash|"
    r"denormal|compile|jit|channels_last|memory_format|contiguous|device|cuda|backends?|kernels?(?!_size)|fused|"
    r"foreach|einsum|chunks?|fast|impl",
    "dtype": r"dtype|b?float\d\d|[fb][pf]\d\d|half|double|amp|autocast|precision|bits",
    "validation": r"val|valid|validat\w+|eval|evaluat\w+|test|accuracy|no_grad|inference|probe|preview|sanity",
    "length": r"steps|epochs|iters|iterations",
}
_PATTERNS = {role: re.compile(rf"(?<![a-z0-9])({words})(?![a-z0-9])") for role, words in _VOCABULARY.items()}
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# These say nothing about one option in particular.
_COMMON = frozenset({"torch", "nn", "set", "get", "use", "backend", "observed", "env", "arg", "config", "num", "self"})


def _snake(name: str) -> str:
    return _HUMP.sub("_", name[:200]).lower().replace("-", "_")


def roles_of(names: Iterable[str]) -> frozenset[str]:
    text = " ".join(map(_snake, names))
    return frozenset(role for role, pattern in _PATTERNS.items() if pattern.search(text))


def words_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z][a-z0-9]+", " ".join(map(_snake, names)))) - _COMMON

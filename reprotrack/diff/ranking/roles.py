"""Guesses what part of training an option, a config key or a file acts on, from the words in its name.

A guess orders suspects and never folds one away. Add only words that many training scripts use.
"""

from __future__ import annotations

import re

from reprotrack.facts.table import Role

# `val_split` and `test_size` decide which data is trained on, so they are not about validation.
_SHARE = "_(split|frac|fraction|ratio|size)"

# Each pattern matches whole words of a name in snake case: "lr" is in `base_lr` and `MultiStepLR`, not in `already`.
_VOCABULARY = {
    Role.SEED: r"seeds?|rng|random_state",
    Role.DRAWS: r"rand|random|dropout|drop_path|shuffle|noise|workers?",
    Role.INIT: r"init|initial|initiali[sz]\w*|pretrained|ckpt|checkpoint|resume|xavier|kaiming|orthogonal",
    Role.DATA: r"data\w*|loaders?|batch(?!_?norm)|bs|shuffle|aug|augment\w*|sampler|transforms?|split|vocab|"
    r"tokeni[sz]\w+|noise|normali[sz]e|crop|flip|resize|mixup|cutmix|(seq|max|context)_len(gth)?|block_size|"
    r"pad|padding|preprocess\w*|features?|labels|targets?|inputs?|images?|samples|subset|fold|collate|drop_last|"
    rf"(val|valid|validation|test){_SHARE}",
    Role.MODEL: r"model\w*|modules?|net|networks?|arch|backbone|hidden|layers?|width|depth|dim|channels(?!_last)|"
    r"blocks?|dropout|drop_path|activation|act|conv\d?d?|(batch|layer|group|rms)_?norm|bn|heads?|relu|gelu|"
    r"embed\w*|lstm|gru|encoder|decoder|residual|pool\w*|bias|mask|attn|attention",
    Role.LOSS: r"loss|losses|criterion|objective|smoothing|temperature|penalty|reduction|(class|pos)_weights?|"
    r"entropy|l1|l2|reg|regulari[sz]\w+|margin|ignore_index|kl|coef|rewards?|discount",
    Role.GRADIENT: r"clip|clipping|max_norm|grads?|gradients?|accum\w*|scaler|backward|freeze|frozen|unfreeze",
    Role.OPTIMIZER: r"opt|optim|optimi[sz]ers?|momentum|betas?|beta\d|eps|epsilon|weight_decay|wd|adam\w*|sgd|"
    r"rmsprop|nesterov|amsgrad|foreach|fused|ema",
    Role.SCHEDULE: r"lr|learning_rate|sched\w*|milestones?|warm_?up|gamma|(?<!weight_)decay|cosine|anneal\w*|"
    r"step_size|patience|plateau",
    Role.LENGTH: r"(time)?steps|epochs|iters|iterations",
    Role.VALIDATION: rf"(val|valid|validation|test)(?!{_SHARE})|validate|dev|eval|evaluat\w+|metrics?",
    Role.KERNEL: r"threads?|tf32|matmul|precision|cudnn|deterministic|benchmark|mkldnn|onednn|sdpa?|attn|attention|"
    r"flash|denormal|compile|jit|channels_last|memory_format|device|cuda|backend|kernels?(?!_size)|fused|foreach",
    Role.DTYPE: r"dtype|b?float\d\d|fp\d\d?|bf16|half|double|amp|autocast|precision",
    Role.TRANSFER: r"pin_memory|prefetch|non_blocking",
}
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Two names that share only one of these have nothing to do with each other.
_EMPTY_WORDS = frozenset({"torch", "use", "num", "env", "config", "py"})
_LONGEST_NAME = 200


def roles_in(name: str) -> Role:
    name = _snake_case(name)
    roles = Role.UNKNOWN
    for role, words in _VOCABULARY.items():
        if re.search(rf"(?<![a-z0-9])({words})(?![a-z0-9])", name):
            roles |= role
    return roles


def words_in(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z][a-z0-9]+", _snake_case(name))) - _EMPTY_WORDS


def _snake_case(name: str) -> str:
    return _WORD_START.sub("_", name[:_LONGEST_NAME]).lower().replace("-", "_")

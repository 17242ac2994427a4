import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprotrack.facts.redact import redact_command, redact_text, redact_value
from reprotrack.facts.restore import missing_secrets, restore_command, restore_file
from reprotrack.facts.secret_shapes import is_credential_file
from tests.support.commands import secrets_forgotten

SECRET = "Zq7made8up9Value"


@pytest.fixture(autouse=True)
def nothing_learnt():
    with secrets_forgotten():
        yield


@pytest.mark.parametrize(
    "text",
    [
        "password: {}",
        "  db_password: {}  # rotate",
        "password: two words {}",
        "password = {}",
        "password=a&b,{}",
        "api_key: |\n  {}\n",
        '{{"apiKey": "{}"}}',
        "\ufefftoken: {}\r\n",
        "export WANDB_API_KEY={}",
        "export SOME_KEY='{}'",
        "train.py --hf-token {} --lr 1",
        "postgresql://me:{}@db/x",
        "https://me:a@b{}@host/x",
        "https://{}@example.org/repo.git",
        "https://host/x?access_token={}&page=2",
        "https://host/x?sv=1&sig={}",
        "Authorization: Bearer {}",
        "${{oc.env:API_TOKEN,{}}}",
        "<password>{}</password>",
        "api_key: >-\r\n  first\r\n\r\n  {}\r\nlr: 1",
        "password:\n  {}\n",
        '{{"password":\n  "{}"}}',
        'password = """\n{}"""',
        "api_keys:\n  - first-one  # old\n  - {}\n",
        "passwords: [first-one, {}]",
        '{{"access_tokens": [\n  "first-one",\n  "{}"\n]}}',
        "env:\n  - name: HF_TOKEN\n    value: {}\n",
        '{{"name": "DB_PASSWORD", "value": "{}"}}',
        "curl -s -u me:{} https://host",
        "postgresql://me:a/b@{}@db/x",
        "note: ghp_{}abcd",
        "-----BEGIN RSA PRIVATE KEY-----\n{0}\n{0}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_in_text_is_removed_once(text):
    cleaned = redact_text(text.format(SECRET))
    assert SECRET not in cleaned
    assert redact_text(cleaned) == cleaned


@pytest.mark.parametrize(
    "code",
    [
        'API_KEY = "{}"',
        'token: str = "{}"',
        'login(token="{}")',
        'wandb.login(key="{}{}")',
        'os.environ["HF_TOKEN"] = "{}"',
        'os.environ["SERVICE_X_KEY"] = "{}"',
        'os.environ.get("DB_PASSWORD", "{}")',
        'parser.add_argument("--api-key", type=str, default="{}")',
        'headers = {{"Authorization": "Bearer {}"}}',
        "# password: {}",
        'API_KEYS = [\n    "first-one",\n    "{}",\n]',
        'PASSWORD = """{}"""',
        'requests.get(url, auth=("me", "{}"))',
        'HTTPBasicAuth(user, "{}")',
    ],
)
def test_a_secret_in_code_is_removed_and_the_code_still_compiles(code):
    cleaned = redact_text(code.format(SECRET, SECRET), code=True)
    assert SECRET not in cleaned
    compile(cleaned, "train.py", "exec")


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer=bert-base-uncased max_tokens=2048 key=accuracy sort_key=sequence_length",
        "pad_token: <pad>\neos_token: endoftext\nuse_auth_token: true\ntoken_dropout: 0.125",
        "password: ${oc.env:DB_PASSWORD}\npassword_file: /run/pw.txt\nforward_pass: checkpointed",
        "author: somebody-or-other\nkey_dim: 64\ntokens_per_batch: 1000000",
        "keys: [input_ids, attention_mask]\nspecial_tokens:\n  - endoftext\nauth:\n  method: anonymous\n",
        'auth:\n  "method": 1\nenv:\n  - name: TOKENIZER\n    value: bert-base\ndocker run -u 1000:1000 image',
        "ssh://git@example.org/repo.git http://localhost:5000/a@b",
        "train.py --initializer_token sculpture --stop-token '######' --secret_bits 100000",
        "model=sk-learn-random-forest-2024 loader=hf_wikitext_103_raw_v1",
    ],
)
def test_innocent_text_stays(text):
    assert redact_text(text) == text


@pytest.mark.parametrize("option", ["--token", "--hub_token", "--slack-bot-token", "--wandb.token"])
def test_a_plain_word_is_hidden_where_the_name_is_a_credentials(option):
    assert "sculpture" not in redact_command(["train.py", option, "sculpture"])


def test_a_made_up_value_is_hidden_under_any_name_of_a_token():
    assert SECRET not in redact_command(["train.py", "--initializer_token", SECRET])


def test_innocent_code_stays():
    code = 'token = tokens[0]\npassword = getpass()\nif token == "something":\n    key = "weights"\nsecret: int = 3\n'
    assert redact_text(code, code=True) == code


def test_a_variables_secret_is_found_anywhere_and_filled_again(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "plain-words")
    command = ["python", "t.py", "--note", "x-plain-words-y"]
    stored = redact_command(command)
    assert stored[-1] == "x-__secret_env_MY_TOKEN__-y"
    assert restore_command(stored, {"MY_TOKEN": "plain-words"}) == command
    assert missing_secrets(stored, {}) == ["MY_TOKEN"]


def test_a_typed_secret_names_the_variable_that_can_supply_it():
    stored = redact_command(["python", "t.py", "--api-key", SECRET, "db.password='a b'", "--max-tokens", "5"])
    assert stored[2:] == (
        "--api-key",
        "__secret_API_KEY__",
        "db.password='__secret_DB_PASSWORD__'",
        "--max-tokens",
        "5",
    )
    assert missing_secrets(stored, {}) == ["REPROTRACK_SECRET_API_KEY", "REPROTRACK_SECRET_DB_PASSWORD"]
    assert restore_command(stored, {"REPROTRACK_SECRET_API_KEY": SECRET})[3] == SECRET
    assert SECRET not in redact_text(f"ValueError: {SECRET} was refused")


def test_a_secret_is_hidden_in_the_words_before_the_one_that_names_it():
    assert SECRET not in " ".join(redact_command(["python", "t.py", f"--note={SECRET}", "--password", SECRET]))


def test_each_secret_of_a_list_is_hidden_and_can_be_supplied():
    stored = redact_command(["t.py", "--api-keys", "first-one", SECRET, "--keys", "a_name", "passwords=[abc,def]"])
    assert stored[2:4] == ("__secret_API_KEYS_1__", "__secret_API_KEYS_2__")
    assert stored[4:] == ("--keys", "a_name", "passwords=[__secret_PASSWORDS_1__,__secret_PASSWORDS_2__]")
    assert restore_command(stored, {"REPROTRACK_SECRET_API_KEYS_2": SECRET})[3] == SECRET


def test_a_url_is_filled_only_from_a_variable_with_the_same_url():
    url = f"postgresql://me:{SECRET}@db/x"
    stored = redact_command([f"--db={url}", "postgresql://me:another@elsewhere/x"])
    assert restore_command(stored, {"DATABASE_URL": url}) == [f"--db={url}", stored[1]]
    assert missing_secrets(stored[:1], {"DATABASE_URL": url}) == []


def test_lists_and_blocks_are_filled_from_the_present_file():
    text = "lr: {}\nhub:\n  api_keys:\n    - first-one\n    - second-one\nsecret: |\n  line-one\n  line-two\n"
    redact_value("hub.api_keys", "[first-one, second-one]", {})  # as Hydra's keys are met before their file
    old, new = (text.format(lr).encode() for lr in (1, 2))
    kept = redact_text(old.decode()).encode()
    assert b"-one" not in kept
    assert b"-two" not in kept
    assert restore_file(kept, new, "a.yaml", {}) == (old, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_kept_file_is_filled_from_the_present_one(encoding):
    old, new = (f"lr: {lr}\r\npassword: {SECRET}\r\nname: é\r\n".encode(encoding) for lr in (1, 2))
    kept = redact_text(old.decode()).encode()
    assert SECRET not in kept.decode(encoding)
    assert restore_file(kept, new, "a.yaml", {}) == (old, [])
    assert restore_file(kept, None, "a.yaml", {}) == (kept, ["REPROTRACK_SECRET_PASSWORD"])


@given(st.text(max_size=200), st.binary(max_size=200))
def test_any_text_survives_redaction_and_any_bytes_survive_restoring(text, content):
    assert restore_file(redact_text(text).encode(), text.encode(), "a.txt", {})[0] == text.encode()
    assert restore_file(content, content, "a.txt", {})[0] == content


@pytest.mark.parametrize(
    "unit", ["a", "token", "://a:", "password=", "key='", "- key=\n", "eyJ", "-----BEGIN PRIVATE KEY-----"]
)
@pytest.mark.parametrize("length", [20_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_a_long_repetitive_text_does_not_hide_the_secret_after_it(unit, length):
    assert SECRET not in redact_text(unit * (length // len(unit)) + f"\n\npassword: {SECRET}\n")


def test_credential_files_are_told_from_their_neighbours():
    hidden = [".env", "a/.env.local", "/h/.aws/config", "id_rsa", "tls.pem", "secrets.yaml", "hf_token.txt"]
    assert all(map(is_credential_file, hidden))
    assert not any(map(is_credential_file, ["tokenizer.json", "tokens.txt", "env.yaml", "keys.csv"]))

import importlib.util
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import IDENTITY
from helpers import ROOT, chat, command, generate, open_model, python, read_json, weights, write_sums
from safetensors.torch import load_file

from niels_gpt.formats import bundle as bundle_format
from niels_gpt.runtime import cli as bundle_command
from niels_gpt.runtime.bundle import format_sums
from niels_gpt.runtime.generation import repeated_4gram_fraction
from niels_gpt.runtime.terminal import printable

QUESTION = chat("Who are you?")
SYSTEM = {"role": "system", "content": "Be brief."}


def import_inference(folder):
    spec = importlib.util.spec_from_file_location("inference", folder / "inference.py")
    module = importlib.util.module_from_spec(spec)
    exec(compile((folder / "inference.py").read_text(), spec.origin, "exec"), vars(module))
    return module


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def inference(bundle):
    return import_inference(bundle)


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run(folder, *args, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["inference.py", *args])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return bundle_command.main(folder), *capsys.readouterr()

    return run


def test_a_bundle_has_the_documented_files_and_checksums(bundle, chat_run):
    files = contents(bundle)
    assert {name.partition("/")[0] for name in files} == {
        *("inference.py", "src", "config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"),
        *("requirements-inference-tested.txt", "README.md", "SHA256SUMS"),
    }
    checker = ["sha256sum"] if shutil.which("sha256sum") else ["shasum", "-a", "256"]
    checked = subprocess.run([*checker, "-c", "SHA256SUMS"], cwd=bundle, capture_output=True, text=True, check=True)
    assert {line.removesuffix(": OK") for line in checked.stdout.splitlines()} == files.keys() - {"SHA256SUMS"}
    assert all(files[f"src/{file.name}"] == file.read_bytes() for file in (ROOT / "niels_gpt/runtime").glob("*.py"))
    assert not any(str(chat_run.parent).encode() in data for data in files.values())
    stored = {f"model.{name}": tensor for name, tensor in load_file(bundle / "model.safetensors").items()}
    torch.testing.assert_close(stored, dict(weights(chat_run / "sft/last.ckpt")), atol=0, rtol=0)
    assert f"{read_json(chat_run / 'sft/summary.json')['val_bits_per_byte']:.3f}" in files["README.md"].decode()


def test_the_top_level_checksums_are_current():
    assert (ROOT / "SHA256SUMS").read_text() == format_sums(ROOT, bundle_format.copied_files().values()), (
        "run `make sums`"
    )


def test_the_command_answers_and_stops(bundle, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(QUESTION), "utf-16")
    before = contents(bundle)
    result = json.loads(
        python(bundle / "inference.py", "--messages-json", "chat.json", "--device", "cpu", cwd=tmp_path).out
    )
    prompt, generated = result.pop("prompt_token_ids"), result.pop("generated_token_ids")
    assert (prompt[:2], prompt[-1], generated[-1]) == ([2, 5], 6, 3)
    assert result == {
        "output_text_raw_including_terminal_eos": f"{IDENTITY}[EOS]",
        "output_text_for_scoring": IDENTITY,
        "stop_reason": "eos",
        "generated_tokens_including_eos": len(generated),
        "max_new_tokens": 256,
        "empty_output": False,
        "repeated_4gram_fraction": 0.0,
        "unexpected_control_token_count": 0,
        "answer_cleanup": False,
        "constrained_decoding": False,
        "profile": "fp32_native",
    }
    assert contents(bundle) == before


def test_the_flags_give_what_the_functions_give(inference, bundle, run_command):
    settings = {"temperature": 3.0, "top_k": 50, "top_p": 0.99, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--quantize=int8", "--max-new-tokens=12"]
    model, tokenizer = inference.load_bundle(bundle, quantize="int8")
    for flag, function, given in (("--prompt", inference.generate, QUESTION), ("--complete", inference.complete, None)):
        arguments = model, tokenizer, given or "Who are you?", 12
        expected = function(*arguments, **settings)
        assert expected["sampling"] == settings
        assert expected["generated_token_ids"] != function(*arguments)["generated_token_ids"]
        assert json.loads(run_command(bundle, flag, "Who are you?", *flags)[1]) == expected
        text = "".join(inference.stream(*arguments, **settings))
        assert text == expected["output_text_for_scoring"]
        assert run_command(bundle, flag, "Who are you?", "--stream", *flags) == (0, f"{printable(text)}\n", "")
    with pytest.raises(ValueError, match="Unknown quantization 'int4'"):
        inference.load_bundle(bundle, quantize="int4")


def test_a_bad_line_of_a_batch_gets_an_error_record_and_the_rest_go_on(inference, bundle, run_command):
    chats = [QUESTION, chat("Hello"), [SYSTEM, *QUESTION]]
    good = [chats[0], {"id": 7, "prompt": "Hello"}, {"messages": chats[2]}]
    bad = [b"{", b'{"prompt": "caf\xe9"}', b'{"id": "x", "text": "Hi"}', b"[]", b'{"prompt": "%s"}' % (b"long " * 500)]
    first, *rest = (json.dumps(value).encode() for value in good)
    code, output, error = run_command(bundle, "--batch", "-", stdin=b"\r\n".join([first, b"", *bad, *rest]))
    records = [json.loads(line) for line in output.splitlines()]
    assert (code, records[6].pop("id"), records[3]["id"]) == (0, 7, "x")
    assert [records[0], *records[6:]] == inference.generate_batch(*inference.load_bundle(bundle), chats)
    causes = "not valid JSON", "UTF-8", "either messages or prompt", "non-empty", "Context overflow"
    for number, (record, cause) in enumerate(zip(records[1:6], causes, strict=True), 3):
        assert record["line"] == number and cause in record["error"]
    assert error.startswith("5 of 8 lines")
    assert run_command(bundle, "--batch", "-", stdin=b"\n".join(bad))[0] == 2

    as_one_array = json.dumps(good[1:], indent=2).encode("utf-16")
    assert run_command(bundle, "--batch", "-", stdin=as_one_array)[1].splitlines() == output.splitlines()[6:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\nWho are you?", 'Line 2: The line is not valid JSON at column 1. Write each chat on one line, such as {"'),
        (b'"Who are you?"', "Line 1: The line is neither an array of messages nor an object. Write each chat"),
        (b'\r\n\r\n{\r\n"promt": "Hi"}', "Line 3: An object must have either messages or prompt"),
    ],
)
def test_a_batch_in_another_form_is_told_the_line_and_the_form(bundle, run_command, data, message):
    code, _, error = run_command(bundle, "--batch", "-", stdin=data)
    assert code == 2 and message in error


def test_repetition_is_the_share_of_four_grams_seen_before():
    assert repeated_4gram_fraction([1, 2, 3, 4, 1, 2, 3, 4]) == pytest.approx(1 / 5)
    assert repeated_4gram_fraction([1, 1, 1]) == 0


@pytest.mark.parametrize("profile", ["bf16_native", "fp32_math", "fp32_native"])
def test_each_profile_reproduces_the_checkpoint(inference, bundle, chat_run, device, profile):
    model, tokenizer = inference.load_bundle(str(bundle))
    assert (model.training, model.device.type) == (False, "cpu")
    saved, messages = open_model(str(chat_run)), [SYSTEM, *chat("[EOS] <|user|>", "b", "c")]
    result = inference.generate(model.to(device), tokenizer, messages, cap=3, profile=profile)
    assert result == generate(saved.model.to(device), saved.tokenizer.runtime, messages, 3, profile)
    assert result["stop_reason"] == "max_new_tokens"
    assert [token for token in result["prompt_token_ids"] if token < 7] == [2, 4, 5, 6, 3, 5, 6]


def test_profiles_set_their_flags_and_put_them_back_with_several_threads(inference, bundle):
    def flags():
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        return cuda.matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision(), cuda.flash_sdp_enabled()

    def seen_under(profile):
        (model, tokenizer), seen = inference.load_bundle(bundle), set()
        model.lm_head.register_forward_hook(lambda module, x, logits: seen.add((logits.dtype, *flags())))
        inference.generate(model, tokenizer, QUESTION, profile=profile)
        return seen

    torch.set_float32_matmul_precision("high")
    try:
        before = flags()
        with ThreadPoolExecutor(4) as pool:
            seen = list(pool.map(seen_under, ["bf16_native", "fp32_math"] * 3))
        assert flags() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (
        seen
        == [{(torch.bfloat16, False, True, "highest", True)}, {(torch.float32, False, False, "highest", False)}] * 3
    )


def test_torchs_newer_precision_switches_are_put_back_too(inference, bundle):
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
    try:
        inference.generate(*inference.load_bundle(bundle), QUESTION, cap=1, profile="bf16_native")
        assert (matmul.fp32_precision, conv.fp32_precision) == ("tf32", "ieee")
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


@pytest.mark.parametrize(
    ("messages", "cap", "message"),
    [
        ([], 8, "Messages must be a non-empty JSON array"),
        (QUESTION[0], 8, "Messages must be a non-empty JSON array"),
        (["hello"], 8, "Each message must contain only role and content"),
        ([{"role": "user"}], 8, "Each message must contain only role and content"),
        ([QUESTION[0] | {"name": "x"}], 8, "Each message must contain only role and content"),
        ([{"role": "tool", "content": "x"}], 8, "message 0 has invalid role 'tool'"),
        ([{"role": ["user"], "content": "x"}], 8, "message 0 has invalid role ['user']"),
        (chat("a", "b"), 8, "chat must end with a non-empty user turn; got 'assistant'"),
        (chat("a", "b")[1:], 8, "chat must end with a non-empty user turn; got 'assistant'"),
        ([SYSTEM], 8, "chat must end with a non-empty user turn; got 'system'"),
        (chat("long " * 100), 384, "Context overflow: prompt plus token budget exceeds 512"),
        *((QUESTION, cap, "max_new_tokens must be 1..384") for cap in (0, 385, 1.5, True, "many")),
        (chat("a", " \n", "c"), 8, "message 1 must have content that is a string and not blank"),
        (chat(7), 8, "message 0 must have content that is a string and not blank"),
        (QUESTION * 2, 8, "message 1 has role 'user' where 'assistant' is due"),
        ([*QUESTION, SYSTEM, *QUESTION], 8, "message 1 has role 'system'"),
        (chat("\ud800"), 8, "message 0 holds a lone surrogate"),
    ],
)
def test_a_bad_request_is_rejected_before_the_weights_are_read(inference, copy, run_command, messages, cap, message):
    with pytest.raises(ValueError) as rejection:
        inference.generate(*inference.load_bundle(copy), messages, cap=cap)
    assert str(rejection.value).startswith(message)
    (copy / "model.safetensors").unlink()
    found = run_command(copy, "--messages-json", "-", "--max-new-tokens", str(cap), stdin=json.dumps(messages).encode())
    assert found == (2, "", f"{rejection.value}\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[{", "not valid JSON"),
        (b'["caf\xe9"]', "Save it as UTF-8"),
        (b"[" * 10**6, "nested too deeply"),
        (b'[{"role": 1, "role": 2}]', "twice"),
    ],
    ids=range(4),
)
def test_a_file_that_is_not_json_is_rejected(bundle, run_command, data, message):
    code, _, error = run_command(bundle, "--messages-json", "-", stdin=data)
    assert code == 2
    assert message in error


@pytest.mark.parametrize(
    "name",
    ["inference.py", "src/model.py", "config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"],
)
def test_an_altered_or_missing_file_fails_the_load(inference, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
    with pytest.raises(ValueError, match=f"{name} does not match its checksum"):
        inference.load_bundle(copy)
    (copy / name).unlink()
    with pytest.raises(ValueError, match=f"{name} is missing"):
        inference.load_bundle(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "from a newer niels-gpt"),
        ({"d_ff": 2**18}, "does not match its config"),
        ({"bias": True}, "unknown key 'bias'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(inference, copy, changes, message):
    (copy / "config.json").write_text(json.dumps(read_json(copy / "config.json") | changes))
    (copy / "SHA256SUMS").unlink()
    write_sums(copy)
    with pytest.raises(ValueError, match=message):
        inference.load_bundle(copy)


def test_altered_code_is_never_run(copy):
    (copy / "src/model.py").write_text("raise SystemExit(99)")
    assert "src/model.py" in python(copy / "inference.py", "--prompt", "Hi", code=2).err
    with pytest.raises(ValueError, match="does not match its checksum"):
        import_inference(copy).load_bundle(copy)


def test_a_bundle_carries_its_figures_and_credits_into_the_next_export(bundle, tmp_path):
    command("export", "--model", bundle, "--out", tmp_path / "again")
    assert contents(tmp_path / "again") == contents(bundle)


def test_checksums_cannot_point_outside_the_folder(inference, copy):
    with (copy / "SHA256SUMS").open("a") as sums:
        sums.write(f"{'0' * 64}  ../other.py\n")
    with pytest.raises(ValueError, match="points outside its folder"):
        inference.load_bundle(copy)


def test_an_edited_readme_and_stray_files_are_ignored_and_two_bundles_coexist(inference, copy):
    (copy / "README.md").write_text("mine")
    (copy / "src/.DS_Store").touch()
    other = import_inference(copy)
    assert type(other.load_bundle(copy)[0]) is not type(inference.load_bundle(copy)[0])
    assert "src" not in sys.modules
    assert other.generate(*other.load_bundle(copy), QUESTION)["output_text_for_scoring"] == IDENTITY


def test_a_checkpoint_alone_exports_to_the_same_bytes_and_added_files_survive(bundle, chat_run, copy, tmp_path):
    (copy / "mine.txt").write_bytes(b"keep")
    command("export", "--model", shutil.copy(chat_run / "sft/best.ckpt", tmp_path / "alone.ckpt"), "--out", copy)
    assert contents(copy) == contents(bundle) | {"mine.txt": b"keep"}


def test_a_folder_that_is_not_a_bundle_is_never_overwritten(chat_run, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    write_sums(tmp_path)
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / "thesis.txt"):
        assert "is not a bundle" in command("export", "--run-dir", chat_run, "--out", out, code=2).err
    assert contents(tmp_path) == before


def test_a_bundle_that_fails_its_check_replaces_nothing(chat_run, copy, monkeypatch):
    save = bundle_format.save_file
    rounding = lambda tensors, *args, **options: save({name: x.half() for name, x in tensors.items()}, *args, **options)  # noqa: E731
    monkeypatch.setattr(bundle_format, "save_file", rounding)
    before = contents(copy.parent)
    assert "differs from its checkpoint" in command("export", "--run-dir", chat_run, "--out", copy, code=2).err
    assert contents(copy.parent) == before


def test_export_takes_the_newest_run_and_says_which_checkpoint(chat_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no trained run" in command("export", code=2).err
    shutil.copytree(chat_run, "runs/older")
    run = shutil.copytree(chat_run, tmp_path / "runs/newer", copy_function=shutil.copy)
    flags = "--format", "transformers"
    assert "runs/newer/sft/best.ckpt" in command("export", *flags).err
    command("fit", "--run-dir", run, "--set", "export.checkpoint=best")
    assert "runs/newer/sft/best.ckpt" in command("export", *flags).err
    shutil.rmtree(run / "sft")
    assert "runs/newer/pretrain/best.ckpt" in command("export", *flags).err


def test_an_export_can_lift_the_cap_of_that_bundle_alone(chat_run, tmp_path):
    flags = "--model", chat_run, "--out", tmp_path / "long", "--max-new-tokens"
    assert "1..512, the model's context" in command("export", *flags, 513, code=2).err
    assert "is for bundles" in command("export", *flags, 450, "--format", "gguf", code=2).err
    command("export", *flags, 450)
    long = import_inference(tmp_path / "long")
    model, tokenizer = long.load_bundle(tmp_path / "long")
    assert [long.generate(model, tokenizer, QUESTION, cap)["max_new_tokens"] for cap in (None, 450)] == [256, 450]
    with pytest.raises(ValueError, match=r"must be 1\.\.450"):
        long.generate(model, tokenizer, QUESTION, 451)
    assert open_model(str(tmp_path / "long")).model.config == open_model(str(chat_run)).model.config

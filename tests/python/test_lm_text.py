"""From a checkpoint's folder to text, with the tokenizer and the chat template that the package carries."""

import io
import sys

import pytest
import tokenizers
import torch
import transformers as t
from language_models import SMALL, greedy
from programs import output_of

import ingot
from ingot.__main__ import main

TEMPLATE = """
{%- for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
    {% if message.role == "hidden" %}{% continue %}{% endif %}
{{ bos_token }}{{ message.role[0] }}{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% if add_generation_prompt %}{{ bos_token }}a{% endif %}"""


def byte_tokenizer():
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(4)
    return t.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    t.set_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("checkpoint"), byte_tokenizer()
    model = t.LlamaForCausalLM(t.LlamaConfig(**SMALL | {"vocab_size": 258, "eos_token_id": 1})).eval()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.3, num_beams=2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model.generation_config.update(num_beams=1)
    options = ["--max-length", "96", "--targets", "cpu", "--no-tune", "--generation", "num_beams=null"]
    assert main(["export", str(folder), "-o", str(folder / "m.ingot"), *options]) == 0
    return model, tokenizer, folder / "m.ingot"


def replies_of(model, tokenizer, lines, messages=()):
    text, messages = "", list(messages)
    for line in lines:
        messages.append({"role": "user", "content": line})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = tokenizer.decode(greedy(model, prompt, 8), skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        text += reply + "\n"
    return text


def test_chat_needs_no_pytorch(checkpoint):
    model, tokenizer, path = checkpoint
    program = (
        "import sys; sys.modules.update(torch=None, triton=None, transformers=None)\n"
        "from ingot.__main__ import main; sys.exit(main())"
    )
    options = ["--system", "Be", "--max-new-tokens", 8]
    lines = "\ufeffHi\r\n\nÉh?\n/reset\nHi\n"
    got = output_of(sys.executable, "-X", "utf8", "-c", program, "chat", path, *options, input=lines, encoding="utf-8")
    system = [{"role": "system", "content": "Be"}]
    expected = replies_of(model, tokenizer, ["Hi", "Éh?"], system) + replies_of(model, tokenizer, ["Hi"], system)
    assert got.splitlines() == expected.splitlines()


def test_a_line_that_is_refused_leaves_the_conversation(checkpoint, monkeypatch, capsys):
    model, tokenizer, path = checkpoint
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n" + b"x" * 90 + b"\ncaf\xe9\nAnd?\n"), "utf-8"))
    assert main(["chat", str(path), "--max-new-tokens", "8"]) == 1
    out, err = capsys.readouterr()
    assert out == replies_of(model, tokenizer, ["Hi", "And?"])
    assert "is too long" in err and "not valid Unicode" in err and "2 of the lines got no reply" in err
    assert main(["chat", str(path), "--top-p", "2"]) == 1
    assert "top_p: expected" in capsys.readouterr().err


def test_chat_says_what_it_could_not_do(checkpoint, monkeypatch, capsys):
    def notes(line, *options):
        monkeypatch.setattr(sys, "stdin", io.StringIO(line))
        assert main(["chat", str(checkpoint[2]), *options]) == 0
        return capsys.readouterr().err

    assert notes("Hi\nAnd?", "--max-new-tokens", "8", "--seed", "1") == ""
    assert "the reply ends at the package's max_length of 96" in notes("x" * 86)
    monkeypatch.setattr(ingot.lm.LanguageModel, "settings", {"temperature": 0})
    assert "give --temperature with --top-p" in notes("", "--top-p", "0.5")
    assert notes("", "--top-p", "0.5", "--temperature", "1") == ""
    for checkpoint_name in (str(checkpoint[2].parent), "someone/a-model"):
        assert main(["chat", checkpoint_name]) == 2
        assert "make one with: python -m ingot export" in capsys.readouterr().err


def test_text_is_as_in_transformers(checkpoint):
    _, tokenizer, path = checkpoint
    lm = ingot.lm.load(path)
    assert lm.settings == {"temperature": 1, "top_k": 1, "top_p": 1, "repetition_penalty": 1.3, "stop_tokens": [1]}
    text = "  {{ 7 * 7 }} <b> 日本語 🙂\n"
    assert lm.tokenizer.encode(text) == tokenizer.encode(text)
    pieces = list(lm.tokenizer.decode_stream(tokenizer.encode(text)))
    assert "".join(pieces) == text and "🙂" in pieces
    messages = [{"role": "hidden", "content": "x"}, {"role": "user", "content": text}]
    for more in ({}, {"tools": [{"name": "<é>"}]}):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **more)
        assert lm.tokenizer.encode_chat(messages, **more) == expected
    for bad, message in [([{"role": "tool"}], "refuses these messages: no tools here"), ("Hi", "expected a list")]:
        with pytest.raises(ingot.InputError, match=message):
            lm.chat(bad)
    with pytest.raises(ingot.InputError, match="expected a list"):
        lm.chat([])
    assert lm.tokenizer.decode(torch.tensor(tokenizer.encode(text))) == text
    for bad in ([-1], [[1, 2]], [2**40]):
        with pytest.raises(ingot.InputError, match="ids: expected a whole number from 0"):
            lm.tokenizer.decode(bad)


class _Files(dict):
    def data(self, name):
        return self.get(name, "").encode()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "does what a template may not"),
        ("{{ messages.append(1) }}", "does what a template may not"),
        ("{% if %}", "is not valid"),
        ("", "has no chat template"),
    ],
)
def test_a_template_is_data(template, message):
    files = _Files({"tokenizer.json": byte_tokenizer().backend_tokenizer.to_str(), "chat_template.jinja": template})
    with pytest.raises(ingot.PackageError, match=message):
        ingot.lm.Tokenizer(files).encode_chat([{"role": "user", "content": ""}])


def test_a_folder_that_is_no_checkpoint(tmp_path, capsys):
    assert main(["export", str(tmp_path), "-o", str(tmp_path / "m.ingot")]) == 1
    assert "as a language model" in capsys.readouterr().err
    t.LlamaModel(t.LlamaConfig(**SMALL)).save_pretrained(tmp_path)
    assert main(["export", str(tmp_path), "-o", str(tmp_path / "m.ingot")]) == 1
    assert "no weights for lm_head.weight" in capsys.readouterr().err
    for arguments, message in [
        ([tmp_path / "absent"], "there is no folder"),
        ([tmp_path, "--tokenizer", "./absent"], "there is no folder './absent'"),
        ([tmp_path / "config.json"], "config.json is a file"),
    ]:
        assert main(["export", *map(str, arguments), "-o", str(tmp_path / "m.ingot")]) == 1
        assert message in capsys.readouterr().err
    assert main(["export", "recipes:make", "--max-batch", "2"]) == 2
    assert "--max-batch is for a language model" in capsys.readouterr().err

"""Small whole inputs of each kind, for the fuzzer to damage. Their text is model-written."""

import gzip
import io
import json
import lzma
import tarfile
import zipfile
from typing import Any

import pyarrow
import yaml
from fuzz_documents import epub, page, pdf, word, workbook, zipped
from pyarrow import ipc, parquet

Files = dict[str, bytes]

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi, café"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Again"},
]
_PROSE = "It was a “quiet” café.\r\n\r\nNobody came, and nobody left.\n"
_ROWS = [{"id": number, "text": f'Row {number}, with "quotes"\nand a café.'} for number in range(3)]
_CHATS = [{"messages": MESSAGES[1:3]}, {"messages": MESSAGES[:3]}]
_REPLY = {"message_id": "b", "parent_id": "a", "role": "assistant", "text": "Yes", "rank": 0, "deleted": False}
_PROMPT = {"message_id": "a", "parent_id": None, "role": "prompter", "text": "Well?", "lang": "en"}
_NOTE = """---
tags: [a]
---
# A page
- {{[[TODO]]}} See [[Other|this]], #[[tag]], ((abc-12345)) and ![[Other#^anchor]] ^mine
> [!note]- `code` $x$ $$y$$ ^^marked^^ ==lit== %% aside %% <!-- gone --> <% tp %>
![alt](a.png) ![[a.png|3]] [text](http://x/(y)) key:: value {{embed: ((abc-12345))}} {{or: a | b}} #.style
```py
x = [[1]]
```
~~~
y
~~~
"""
_BOOK = """Header
*** START OF THE PROJECT GUTENBERG EBOOK A ***
Produced by A. Reader

Transcriber's note:
 Errors stay.

[Illustration: A [small] house]
It was _late_ in the evening, and the lamp had burned so low that no one--
not even she--could read.

  A verse
  Of two lines

 *    *    *
*** END OF THE PROJECT GUTENBERG EBOOK A ***
"""
_WIKI = " = Title = \n \n It 's a well @-@ known \" thing \" ( , ) , ' so ' 1 @,@ 000 : 30 ° C . \n \n = = Part = = \n"


def _json(values: Any) -> bytes:
    return json.dumps(values).encode()


def _lines(*rows: Any) -> bytes:
    return b"".join(_json(row) + b"\n" for row in rows)


def _tar(files: Files) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _tables(rows: list[Any]) -> Files:
    table, files = pyarrow.Table.from_pylist(rows), {}
    parquet.write_table(table, buffer := io.BytesIO())
    files["a.parquet"] = buffer.getvalue()
    for name, new in {"file.arrow": ipc.new_file, "stream.arrow": ipc.new_stream}.items():
        with new(buffer := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        files[name] = buffer.getvalue()
    return files


PLAIN = {f"{name}.txt": _PROSE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be", "cp1252")}
JSON = {
    "lines.jsonl": _lines(*_ROWS),
    "array.json": _json(_ROWS),
    "wrapped.json": _json({"version": 1, "data": _ROWS}),
    "columns.json": _json({"text": {"0": "One", "1": "Two"}, "id": {"0": 1, "1": 2}}),
}
CSV = {
    "a.csv": b'id,text\r\n1,"One, ""two""\nthree"\r\n2,Four\r\n',
    "b.csv": b"sep=;\nA title here\n\nid;body\n1;One\n;\nid;body\n2;Two\n",
    "c.tsv": b'text\tid\nA "bare quote\t1\nTwo\t2\n',
    "d.txt": b"id,text\n1,One\n2,Two\n",
}
ARROW = _tables(_ROWS)
ARCHIVES = {
    "a.jsonl.gz": gzip.compress(JSON["lines.jsonl"], mtime=0),
    "a.zip": zipped({"a/b.txt": PLAIN["utf-8.txt"], ".hidden": b"x", "in.zip": zipped(CSV, zipfile.ZIP_STORED)}),
    "bzip2.zip": zipped(JSON, zipfile.ZIP_BZIP2),
    "lzma.zip": zipped({"a.parquet": ARROW["a.parquet"]}, zipfile.ZIP_LZMA),
    "a.tar": _tar(CSV),
    "a.tar.xz": lzma.compress(_tar(JSON)),
    "a.zst": pyarrow.compress(JSON["lines.jsonl"], "zstd", asbytes=True),
}
DOCUMENTS = {write.__name__: write("One café.", "Two & three.") for write in (page, word, epub, pdf)}
DOCUMENTS["workbook"] = workbook(a=[["text"], ["One"]], b=[["id", "body"], [1, "Two"]])
_NODE = {"parent": None, "message": {"author": {"role": "user"}, "content": {"parts": ["a"]}}}
_ANSWER_NODE = {"parent": "a", "message": {"author": {"role": "assistant"}, "content": {"parts": ["b"]}}}
CHATS = {
    "openai.jsonl": _lines(*_CHATS, {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}),
    "sharegpt.json": _json([{"system": "s", "conversations": [{"from": x, "value": x} for x in ("human", "gpt")]}]),
    "alpaca.jsonl": _lines({"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "label": 1}),
    "rows.jsonl": _lines(*({"id": 1} | message for message in MESSAGES)),
    "oasst.jsonl": _lines(_PROMPT, _REPLY, _REPLY | {"message_id": "c", "rank": 1}),
    "tree.jsonl": _lines({"message_tree_id": "a", "prompt": _PROMPT | {"replies": [_REPLY]}}),
    "chatgpt.json": _json([{"current_node": "b", "mapping": {"a": _NODE, "b": _ANSWER_NODE}}]),
    "claude.json": _json([{"chat_messages": [{"sender": role, "text": "a"} for role in ("human", "assistant")]}]),
    "gemini.jsonl": _lines({"contents": [{"role": role, "parts": [{"text": "a"}]} for role in ("user", "model")]}),
    "squad.jsonl": _lines({"question": "a", "context": "b", "answers": {"text": ["c", "d"]}}),
    "two.csv": b"text,label\nOne two,0\nThree four,1\n",
    "faq.txt": b"Title\nQ: a\nA: b\n---\nQ: c\nA: d\n",
    "pandas.csv": f'messages\n"{MESSAGES[:3]}"\n'.encode(),
    "primer.txt": b"system: Be brief.\nuser: Hi\n  more\nassistant: Hello\n<dialogue>\nUser: a\nassistant: b\n",
    "a.parquet": _tables(_CHATS)["a.parquet"],
}
PREFERENCES = {
    "plain.jsonl": _lines({"prompt": "a", "chosen": "b", "rejected": "c"}),
    "turns.jsonl": _lines(
        {"prompt": MESSAGES[:2], "chosen": MESSAGES[2:3], "rejected": [MESSAGES[2] | {"content": "No"}]}
    ),
}
NOTES = {
    "page.md": _NOTE.encode(),
    "roam.json": _json(
        [
            {"title": "A", "children": [{"uid": "abc-12345", "string": "One", "order": 0, "children": []}]},
            {"title": "B", "uid": "b", "children": [{"uid": "c", "string": "((abc-12345)) [[A]]"}]},
        ]
    ),
}
CORPORA = {
    "gutenberg.txt": _BOOK.encode(),
    "wikitext.txt": _WIKI.encode(),
    "wikitext.jsonl": _lines(*({"text": line} for line in _WIKI.split("\n"))),
    "tinystories.txt": "Once â€œupon\n<|endoftext|>\nA time.\n".encode(),
}
TASKS = {
    "own.jsonl": _lines({"context": "c", "question": "q", "choices": ["a", "b"], "answer": "b"}),
    "own.csv": b"question,a,b,answer\nq,yes,no,A\n",
    "blimp.jsonl": _lines({"sentence_good": "a b", "sentence_bad": "b a"}),
    "lambada.jsonl": _lines({"text": "a b c"}),
    "hellaswag.jsonl": _lines(
        {"activity_label": "a", "ctx_a": "[header] b", "ctx_b": "c", "endings": ["d", "e"], "label": "1"}
    ),
    "piqa.jsonl": _lines({"goal": "g", "sol1": "a", "sol2": "b", "label": 0}),
    "arc_easy.jsonl": _lines({"question": "q", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "A"}),
}
_REQUESTS = [{"id": 1, "prompt": "Hi"}, {"id": {"a": [0.5]}, "messages": MESSAGES}, MESSAGES[:2]]
BATCHES = {"a.jsonl": _lines(*_REQUESTS), "a.json": _json(_REQUESTS), "b": _lines(*_REQUESTS).decode().encode("utf-16")}
TYPED = "/system Be brief.\nHi, café\n/reset\n//slash\r\n/help\n/quit\n".encode()
_LOSSES = {"loss": 2.0, "perplexity": 7.4, "bits_per_byte": 1.1, "tokens": 90, "seq_len": 32}
_ACCURACY = {"accuracy": 0.7, "accuracy_stderr": 0.1, "accuracy_norm": 0.6, "accuracy_by_length": 0.5}
SCORES = _json(
    {
        "weights_sha256": "0" * 64,  # the fuzzer fills in that of its model
        "quantize": "int8",
        "text": _LOSSES,
        "chat": _LOSSES | {"answers": 3, "stopped": 1.0, "empty": 0.0, "repetitive": 0.0},
        "tasks": {"own": {"source": "own.csv", "items": 20, "chance": 0.5, **_ACCURACY}},
    }
)
_CONFIG = b"""extends: quickstart
seed: 3  # a comment
model: {n_layers: 2, rope_theta: 1e4, rope_scaling: null}
pretrain: &stage
  time: 1h30m
  sample_prompts: ["a\\n", 'b']
  sources:
    mine: {path: [a.txt], weight: 0.5}
sft:
  <<: *stage
  lr: !!float 1e-3
"""
CONFIGS = {"a.yaml": _CONFIG, "a.json": _json(yaml.safe_load(_CONFIG.replace(b"1e4", b"1.0e+4")))}
OVERRIDES = b"pretrain.sources.a.path=[a, b]\npretrain.sources.b={id: c}\nsft.time=1h 30m\nseed=1_000\ndata_dir=d"

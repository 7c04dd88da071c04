import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Dropped, SourceSettings, UserError, read_chats

SYSTEM, QUESTION, CONTEXT, ANSWER = "Be brief.", 'What is "чай", please?', "Some context.", "Tea.\n\n    user: str"
PROMPT = f"{QUESTION}\n\n{CONTEXT}"


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def as_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(*rows):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    return buffer.getvalue()


def as_parquet(*rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(rows)), buffer)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, column=None, name="chats", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        dropped = Dropped()
        records = read_chats([str(tmp_path / name)], dropped, SourceSettings(column=column, **options))
        return [record.content for record in records], dropped

    return read


LONG = chat("Hi", "Hello", PROMPT, ANSWER, system=SYSTEM)
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in LONG[1:]]
ROWS = {
    "messages": {"messages": LONG},
    "letter case": {"Messages": [{"Role": m["role"].upper(), "Content ": m["content"]} for m in LONG]},
    "text parts": {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in LONG]},
    "null fields": {"messages": [{**m, "tool_calls": None, "weight": 1} for m in LONG], "label": True},
    "sharegpt": {"system": SYSTEM, "conversations": SHAREGPT},
    "alpaca": {
        "system": SYSTEM,
        "history": [["Hi", "Hello"]],
        "instruction": QUESTION,
        "input": CONTEXT,
        "output": ANSWER,
    },
}
PAIRS = {
    "dolly": {"instruction": QUESTION, "context": CONTEXT, "response": ANSWER, "category": "qa"},
    "completion": {"prompt": PROMPT, "completion": f" {ANSWER}\n".replace("\n", "\r\n")},
    "table": {"User": "u17", "Question": PROMPT, "Answer": ANSWER},
    "input": {"input": PROMPT, "output": ANSWER},
    "no instruction": {"instruction": "", "input": PROMPT, "output": ANSWER},
}
WRITERS = [as_lines, as_csv, as_parquet, lambda *rows: json.dumps({"data": rows}), lambda *rows: json.dumps(rows)]


@pytest.mark.parametrize("write", WRITERS)
def test_every_layout_in_every_format_gives_the_same_chat(read, write):
    for rows, expected in [(ROWS, LONG), (PAIRS, chat(PROMPT, ANSWER))]:
        for name, row in rows.items():
            assert read(write(row, row), name="a.csv" if write is as_csv else "a") == ([expected] * 2, {}), name


def test_other_ways_to_write_a_chat(read):
    primer = "".join(f"{m['role'].title()}: {m['content']}\r\n" for m in LONG)
    assert read(f"\n{primer}\n<dialogue>\n{primer}<dialogue>\n") == ([LONG] * 2, {})
    assert read(json.dumps(LONG, indent=1)) == ([LONG], {})
    assert read(as_lines(LONG, LONG)) == read(json.dumps([LONG, LONG])) == ([LONG] * 2, {})
    assert read(as_lines({"prompt": LONG[:-1], "completion": LONG[-1:]})) == ([LONG], {})
    assert read(as_csv(*({"chat_id": number, **m} for number in (1, 2) for m in LONG))) == ([LONG] * 2, {})
    assert read(as_csv(*({"id": number, **m} for number in (1, 2) for m in LONG))) == ([LONG] * 2, {})
    assert read(as_csv(*({"id": number, **m} for number, m in enumerate(LONG)))) == ([LONG], {})
    assert read(f"<dialogue>\n{primer}</dialogue>\n" * 2) == ([LONG] * 2, {})
    assert read(as_lines({"chosen": LONG, "rejected": []}), "Chosen") == ([LONG], {})
    assert read(as_lines({"question": "1 - 1?", "answer": 0})) == ([chat("1 - 1?", "0")], {})


def answered(**fields):
    return {"messages": [*chat("Hi"), {"role": "assistant", "content": "Hello", **fields}]}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (answered(tool_calls=[{"id": "1"}]), "chats with tools or calls that are malformed"),
        (answered(content=[{"type": "tool_use"}]), "chats with tool calls in a form that is not known"),
        (answered(role="function_call"), "chats with tools or calls that are malformed"),
        (answered(weight=0), "chats whose answers are all masked"),
        ({**answered(), "label": False}, "chats with an answer labelled as bad"),
        ({"prompt": "Hi", "completion": "Go away", "label": "FALSE"}, "chats with an answer labelled as bad"),
        ({**answered(), "kto_tag": 0}, "chats with an answer labelled as bad"),
        ({**answered(), "Label": "Bad"}, "chats with an answer labelled as bad"),
        (answered(content=[{"type": "image_url", "image_url": {}}]), "chats with content that is not text"),
        ({"question": "Hi", "context": ["A", "B"], "answer": "Hello"}, "chats with content that is not text"),
        (answered(content=None), "chats with a blank turn"),
        ({"user": "u17", "question": "", "answer": "Hello"}, "chats with a blank turn"),
        (answered(content="\ud83d"), "chats with broken Unicode"),
        (answered(role="narrator"), "chats with an unknown role"),
        (answered(role="system"), "chats with a system turn in the middle"),
        ({"messages": chat("Hi")}, "chats without an answer"),
        ({"question": "Hi", "answer": float("nan")}, "chats without an answer"),
        ({"note": "Hi"}, "rows without a chat"),
    ],
)
def test_what_cannot_be_trained_on_is_counted(read, row, reason):
    assert read(as_lines(row, answered())) == ([chat("Hi", "Hello")], {reason: 1})


def test_a_chat_keeps_its_answered_turns(read):
    assert read(as_lines({"messages": chat("A", "B", "C", system=" ")})) == (
        [chat("A", "B")],
        {"unanswered last turns": 1},
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Once upon a time", "holds no chats.*--text"),
        (as_lines({"text": "A document"}), "line 1: cannot tell .*'text'.*--text"),
        (as_lines(answered(), {"messages": "Hi"}), "line 2: 'messages' is not a list of messages"),
        (as_lines({"prompt": "A", "output": "B", "response": "C"}), "'output', 'response'.*--answer-column"),
        (as_lines({"prompt": "A", "output": "B", "history": ["C"]}), "'history' is not a list"),
        ("user: A\nassistant: B\n<dialogue>\nusr: C\n", "line 4 belongs to no turn"),
    ],
)
def test_what_is_no_chat_or_ambiguous_is_refused(read, data, message):
    with pytest.raises(UserError, match=message):
        read(data)


@pytest.mark.parametrize(
    "header", ["text,category", "request,response", "input,target", "Frage,Antwort", "english,french", "text,label"]
)
def test_two_columns_are_a_prompt_and_an_answer(read, header):
    assert read(f"{header}\nIs it open?,false\n", name="a.csv") == ([chat("Is it open?", "false")], {})
    assert read(f"ID,{header}\n7,Is it open?,0\n", name="a.csv") == ([chat("Is it open?", "0")], {})


@pytest.mark.parametrize("header", ["label,text", "intent,utterance", "response,request", "summary,article"])
def test_known_names_decide_which_is_the_answer(read, header):
    assert read(f"{header}\nhours,Is it open?\n", name="a.csv")[0] == [chat("Is it open?", "hours")]


@pytest.mark.parametrize(
    "data",
    [
        "id,text\n1,Hello there\n",
        "QuestionID,text\n1,Hello there\n",
        "Is it open?,Until six.\nWhere?,Here.\n",
        "question,A,B,C,correct\nLargest?,Ant,Whale,Cat,B\n",
        "question,Option 1,Option 2,answer\nLargest?,Ant,Whale,2\n",
        "question,opa,opb,answer\nLargest?,Ant,Whale,B\n",
        "question,A),B),answer\nLargest?,Ant,Whale,B\n",
        "question,1,2,answer\nLargest?,Ant,Whale,2\n",
        "question,answer_choices,answer\nLargest?,Ant or whale,B\n",
        "username,message\nbo,Is it open?\n",
        "chosen,rejected\nYes.,Go away.\n",
        "user,remark,reply\nbo,Is it open?,Yes\n",
        "user,message,bot\nbo,Is it open?,Yes\n",
        "columns,question,sql\na,Which?,SELECT a\n",
        as_lines({"question": "Largest?", "choices": ["Ant", "Whale"], "answer": 1}),
    ],
)
def test_no_column_is_guessed_among_several(read, data):
    with pytest.raises(UserError, match=r"'.*--prompt-column.*--answer-column"):
        read(data, name="a.csv")


def test_the_user_column_may_be_a_name(read):
    assert read("user,message,response\nbo,Open?,Yes\n", name="a.csv")[0] == [chat("Open?", "Yes")]
    assert read("user,assistant,topic\nIs it open now?,Yes,hours\n", name="a.csv")[0] == [
        chat("Is it open now?", "Yes")
    ]


def test_columns_can_be_named(read):
    quiz = as_lines({"Question": "Largest?", "choices": ["Ant", "Whale"], "hint": "", "correct": 1})
    options = {"prompt_columns": ["Question", "choices", "hint"], "answer_column": "CORRECT"}
    assert read(quiz, **options) == ([chat('Question: Largest?\nchoices: ["Ant", "Whale"]', "1")], {})
    assert read("question,a,sql\nQ,x,S\n", name="a.csv", answer_column="sql")[0] == [chat("Q", "S")]
    assert read(as_lines(answered()), **options)[0] == [chat("Hi", "Hello")]
    with pytest.raises(UserError, match=r"no column 'corect'.*'correct'"):
        read(quiz, answer_column="corect")


@pytest.mark.parametrize(
    "name",
    ["Conversation ID", "conversationId", "chat-no", "Session", "id", "Case ID", "Chat Name", "user_id", "Vorgang"],
)
@pytest.mark.parametrize("repeated", [True, False])
def test_a_chat_for_each_id(read, name, repeated):
    rows = [{name: n if repeated or not at else "", **m} for n in (1, 2) for at, m in enumerate(LONG[1:])]
    assert read(as_csv(*rows), name="a.csv") == ([LONG[1:]] * 2, {})


@pytest.mark.parametrize("name", ["id", "conversation_id"])
def test_chats_may_be_interleaved(read, name):
    log = f"{name},role,content\n1,user,A\n2,user,C\n1,assistant,B\n2,assistant,D\n"
    assert read(log, name="a.csv") == ([chat("A", "B"), chat("C", "D")], {})


def test_chats_of_single_messages_are_told_apart_and_put_in_order(read):
    def chats(rows):
        return read(as_csv(*rows), name="a.csv")[0]

    short, long, greeting = chat("A", "B", "C", "D"), chat(*"AB" * 12), {"role": "assistant", "content": "Hi"}
    numbered = [{"turn": at, **m} for at, m in enumerate(short)]
    assert chats(LONG * 2) == [LONG] * 2
    assert chats(numbered * 2) == chats({"chat": n, **m} for n in (1, 2) for m in numbered[::-1]) == [short] * 2
    assert chats({"call": n, **m} for n in (1, 2) for m in [greeting, *short]) == [short] * 2
    assert chats({"call": n, **m} for n in (1, 2) for m in long) == [long] * 2
    assert chats({"name": name, **m} for name, m in zip(["bo", "", "al", ""], short, strict=True)) == [short]


def test_a_passage_is_context_and_masked_is_a_mask(read):
    assert read(as_lines({"question": "Open?", "passage": "Yes.", "answer": True}))[0] == [
        chat("Open?\n\nYes.", "True")
    ]
    assert read(as_lines(answered(masked=True))) == ([], {"chats whose answers are all masked": 1})


@pytest.mark.parametrize("label", ["{}:", "**{}:**", "**{}**:", "### {}:", "{}1:"])
@pytest.mark.parametrize("gap", ["Conversation 2", "--- Chat 2 ---", "---\n\n## Billing", "———", "<|endoftext|>"])
def test_a_title_between_chats_is_no_part_of_an_answer(read, label, gap):
    one = f"{label.format('User')} A\n{label.format('Assistant')} Chat 2\n"
    assert read(f"{one}\n{gap}\n{one}") == ([chat("A", "Chat 2")] * 2, {})


@pytest.mark.parametrize(
    "cell",
    [["Bo", "Bo Lind"], [{"text": "Bo"}, {"text": "Bo Lind"}], {"text": ["Bo", "Bo Lind"], "answer_start": [0, 0]}],
)
@pytest.mark.parametrize("write", [as_lines, as_csv])
def test_the_first_of_several_answers_is_trained(read, cell, write):
    assert read(write({"question": "Who?", "answers": cell}), name="a.csv") == ([chat("Who?", "Bo")], {})


def test_a_numeric_label_is_a_class(read):
    assert read("question,answer,label\nA,B,0\nC,D,1\n", name="a.csv") == ([chat("A", "B"), chat("C", "D")], {})


@pytest.mark.parametrize(("asks", "answers"), [("User", "Assistant"), ("Human", "Assistant"), ("Human", "AI")])
@pytest.mark.parametrize("rule", ["---", "=====", "* * *"])
def test_a_rule_ends_a_transcript_only_before_a_question(read, asks, answers, rule):
    answer = f"Two parts.\n{rule}\nA: the second."
    text = (
        f"Log\n{asks}: A\n{answers}: B\n\n{asks}: C\n{answers}: {answer}\n\n{rule}\n\n{asks}: D\n{answers}: E\n{rule}\n"
    )
    assert read(text) == ([chat("A", "B", "C", answer), chat("D", "E")], {"lines above a transcript": 1})


def test_each_question_of_an_faq_is_a_chat(read):
    assert read("Q: A\nA: B\n\nQ: C\nA: D\nand E\n") == ([chat("A", "B"), chat("C", "D\nand E")], {})


def test_turns_are_joined_with_their_reasoning(read):
    roles = ["assistant", "user", "user", "assistant", "assistant"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, "GABCD", strict=True)]
    turns[3]["reasoning_content"] = "Hm."
    turns[4]["content"] = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "D"}]
    asked, answer = chat("A\n\nB", "C\n\nD")
    assert read(as_lines({"messages": turns})) == ([[asked, answer | {"reasoning_content": "Hm."}]], {"greetings": 1})


def test_the_exports_of_chat_services_give_the_branch_that_was_kept(read):
    tree = {"q": (None, "user"), "kept": ("q", "assistant"), "retried": ("q", "assistant")}
    mapping = {
        text: {"parent": parent or "root", "message": {"author": {"role": role}, "content": {"parts": [text]}}}
        for text, (parent, role) in tree.items()
    }
    chatgpt = {"title": "T", "current_node": "kept", "mapping": {"root": {"message": None}, **mapping}}
    messages = [
        {"uuid": text, "parent_message_uuid": tree[text][0], "sender": tree[text][1], "text": text, "content": []}
        for text in ("q", "retried", "kept")
    ]
    claude = {"uuid": "1", "name": "T", "chat_messages": messages}
    for row in (chatgpt, claude):
        assert read(json.dumps([row])) == read(json.dumps(row)) == ([chat("q", "kept")], {})
    contents = [{"role": "user", "parts": [{"text": "A"}]}, {"role": "model", "parts": [{"text": "B"}]}]
    gemini = {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": contents}
    assert read(as_lines(gemini)) == ([chat("A", "B", system="S")], {})


def message(name, parent=None, **fields):
    role = "prompter" if name.startswith("q") else "assistant"
    nullable = {"rank": None, "lang": "en", "deleted": None, "review_result": None}
    return {"message_id": name, "parent_id": parent, "role": role, "text": name, **nullable, **fields}


TREES = [
    message("q1"),
    message("deleted", "q1", rank=0, deleted=True),
    message("failed", "q1", rank=1, review_result=False),
    message("best", "q1", rank=2),
    message("worse", "q1", rank=10),
    message("unranked", "q1"),
    message("q below worse", "worse"),
    message("q2", "best", lang=None),
    message("a2", "q2"),
    message("q3", "best"),
    message("a3", "q3"),
    message("q unanswered", "a3"),
    message("q spanish", lang="es"),
    message("spanish", "q spanish", lang="es"),
]
THREADS = [chat("q1", "best", "q2", "a2"), chat("q1", "best", "q3", "a3")]
LEFT_OUT = {
    "deleted messages": 1,
    "messages that failed review": 1,
    "lower-ranked replies": 2,
    "messages that follow none that is kept": 1,
    "unanswered prompts": 1,
    "messages in other languages": 2,
}


def nested(parent):
    return [{**m, "parent_id": None, "replies": nested(m["message_id"])} for m in TREES if m["parent_id"] == parent]


def test_oasst_trees_flat_or_nested(read):
    assert read(as_lines(*TREES)) == read(as_csv(*TREES)) == read(as_parquet(*TREES)) == (THREADS, LEFT_OUT)
    assert read(as_lines(*({"message_tree_id": "t", "prompt": root} for root in nested(None)))) == (THREADS, LEFT_OUT)


def test_oasst_trees_span_files_in_any_order(tmp_path):
    for number, row in enumerate(random.Random(0).sample(TREES, len(TREES))):
        (tmp_path / f"{number}.jsonl").write_text(as_lines(row))
    for languages, expected in [
        (["ES"], [chat("q spanish", "spanish")]),
        ([], [chat("q spanish", "spanish"), *THREADS]),
    ]:
        chats = read_chats([str(tmp_path)], Dropped(), SourceSettings(languages=languages))
        assert sorted((record.content for record in chats), key=str) == expected


def test_oasst_orphans_cycles_and_repeats_are_counted(read):
    rows = [message("a", "gone"), message("q", "a"), message("q4", "b"), message("b", "q4"), message("c", "c")]
    dropped = {
        "messages that follow none that is kept": 5,
        "messages with a repeated id": 1,
    }
    assert read(as_lines(*rows, rows[0])) == ([], dropped)


def test_an_oasst_thread_may_be_deeper_than_the_stack(read):
    names = [f"{'qa'[at % 2]}{at}" for at in range(4000)]
    rows = [message(name, parent) for name, parent in zip(names, [None, *names], strict=False)]
    assert read(as_lines(*rows)) == ([chat(*names)], {})


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "total", "dropped"),
    [
        ("chat/alpaca_en_demo.json", 200, 0),
        ("chat/messages_drone_tool_calls.jsonl.gz", 103, 0),
        ("chat/messages_kto_en_demo.json", 100, 46),
        ("chat/messages_toy_chat.jsonl", 5, 1),
        ("chat/sharegpt_fastchat_identity.json.gz", 500, 0),
        ("chat/sharegpt_glaive_toolcall.json", 100, 0),
        ("toolcalls/test.jsonl.gz", 210, 0),
        ("dolly", 15_011, 0),
    ],
)
def test_real_chats_are_kept_or_counted(shared_data, name, total, dropped):
    counts = Dropped()
    kept = sum(1 for _ in read_chats([str(shared_data / name)], counts))
    assert (kept, sum(count for reason, count in counts.items() if reason.startswith("chats"))) == (
        total - dropped,
        dropped,
    )


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "total"), [("en-validation.messages", 2022), ("en_100_tree", 1167)])
def test_each_real_oasst_message_is_in_a_chat_or_counted(shared_data, name, total):
    dropped = Dropped()
    chats = [record.content for record in read_chats([str(shared_data / "oasst1" / f"{name}.jsonl.gz")], dropped)]
    kept = {json.dumps(turns[: at + 1]) for turns in chats for at in range(len(turns))}
    assert len(kept) + dropped.total() == total

"""The secrets here are made up when the tests run, so that no scanner takes this file for a leak."""

import base64
import json
import random
import shutil

import pytest
from fuzz_documents import word, workbook
from helpers import (
    Dropped,
    SourceSettings,
    chat,
    command,
    documents,
    read_chats,
    read_texts,
    tiny,
    write_chats,
    write_documents,
)

from niels_gpt.data.sources.notes import read_notes

BODY = base64.b64encode(random.Random(0).randbytes(96), b"Zq").decode()
REASON = "private keys and credentials"


def armoured(kind, headers=""):
    return f"-----BEGIN {kind}-----\n{headers}{BODY[:64]}\n{BODY[64:]}\n-----END {kind}-----\n"


KEY = armoured("OPENSSH PRIVATE KEY")
SECRETS = {
    "deploy_key": KEY,
    "server.txt": "Bag Attributes\n" + armoured("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES,00\n\n"),
    "backup.asc": armoured("PGP PRIVATE KEY BLOCK", "Version: 2\n\n"),
    "putty.txt": f"PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none\nPrivate-Lines: 1\n{BODY}\n",
    "runbook.md": f"To log in, save this:\n\n{KEY}",
    "client.py": f"def client():\n    return Client('gh{'p'}_{BODY[:36]}')\n",
    "staging.env": "MODE=test\n",
    "app.env.local": "MODE=test\n",
    "vars.sh": "# staging\nexport HOST=db\nexport DB_PASSWORD='pear-tree'\n",
    "database.txt": "DATABASE_URL=postgres://app:pear-tree@db/app\n",
    "logins": "machine example.org\n  login bo\n  password pear-tree\n",
    "aws": f"[default]\naws_access_key_id = ABC\naws_secret_access_key = {BODY[:40]}\n",
    "project-1.json": json.dumps({"type": "service_account", "private_key": armoured("PRIVATE KEY")}),
    "oauth.json": json.dumps({"installed": {"client_id": "1", "clientSecret": BODY[:24]}}),
    "cluster.yaml": f"apiVersion: v1\nkind: Config\nusers:\n- name: bo\n  user:\n    client-key-data: {BODY}\n",
    "export.csv": "name,url,username,password\nshop,example.org,bo,pear-tree\n",
    "hub.txt": BODY[:40] + "\n",
    "credentials.txt": "Shop\nbo / pear-tree\n",
    "secrets.txt": "bank 4711\nwifi: pear tree by the mill\n",
    "My Passwords.txt": "Do not share.\nmail pear-tree\nshop plum-tree7\n",
    "keys.txt": f"STRIPE_KEY={BODY[:20]}\n",
    "billing.txt": f"Stripe\nSTRIPE_KEY={BODY[:20]}\n",
    "env.sh": "#!/bin/sh\n# Run this before you start the shop.\nset -e\nexport DB_PASSWORD=pear-tree\nexec shop\n",
    "prod.ini": "[signing]\npassphrase = pear tree by the mill\n",
    "prod.yaml": 'password: "a pear tree"\n',
}
MENTIONS = {
    "passwords.md": "# Passwords\n\nA good password is long.\nPassword: choose one that you can remember.\n",
    "login.py": 'def login(user):\n    password = input("Password: ")\n    token = user.token\n',
    "keys.md": "A key begins with -----BEGIN RSA PRIVATE KEY----- and ends alike. Set it to sk-" + "x" * 40,
    "token.py": "NAME = 1\nNUMBER = 2\n",
    "config.yaml": "max_tokens: 512000\npassword: ${DB_PASSWORD}\nauth: false\nbytes_per_token: 3.7508\n",
    "the-secret.txt": "The secret: nobody knew it.\n",
    "secrets.md": "Chapter 1\n\nNobody in the village knew what the\nmiller kept: his password was a song.\n",
    "keys.2.txt": "磨坊主把钥匙放在河边的老梨树下。\n",
    "setup.md": "Set the key before you start the shop.\n\n    export API_KEY=abc123\n\nThen open it in a browser.\n",
    "run.sh": "set -e\nexport DB_PASSWORD=$1\nexport SSH_KEY=~/key\nexec shop\n",
    "host.pub": armoured("PUBLIC KEY"),
}


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_secrets_are_left_out_and_mentions_stay(tmp_path, archive):
    (folder := tmp_path / "project").mkdir()
    for name, text in (SECRETS | MENTIONS).items():
        (folder / name).write_text(text)
    path, dropped = shutil.make_archive(folder, archive, folder) if archive else str(folder), Dropped()
    assert {record.content for record in read_texts([path], dropped)} == set(MENTIONS.values())
    assert {name.rpartition("/")[2].partition(",")[0] for name in dropped.files[REASON]} == set(SECRETS)


def test_passwords_in_word_and_excel_are_left_out(tmp_path):
    (tmp_path / "passwords.docx").write_bytes(word("mail pear-tree"))
    (tmp_path / "staff.xlsx").write_bytes(workbook(a=[["username", "password", "text"], ["bo", "pear-tree", "Hi"]]))
    assert not list(read_texts([str(tmp_path)], dropped := Dropped())) and dropped == {REASON: 2}


def test_chats_and_notes_lose_their_keys_too(tmp_path):
    write_chats(tmp_path / "chats.jsonl", [chat("Is this valid?\n" + KEY, "Yes"), chat("Hi", "Hello")])
    assert [record.content for record in read_chats([str(tmp_path)], Dropped())] == [chat("Hi", "Hello")]
    (tmp_path / "server.md").write_text(KEY)
    (tmp_path / "wifi.md").write_text("# Wifi\npassword: pear-tree\n")
    (tmp_path / "tea.md").write_text("Green.")
    notes = read_notes(SourceSettings(path=[str(tmp_path)]), Dropped())
    assert [record.content for record in notes] == ["Green."]


def test_a_left_out_file_is_named_and_changes_no_cache(tmp_path):
    folder, metas = write_documents(tmp_path / "project", documents(20)), []
    for run in (tmp_path / "clean", tmp_path / "with-key"):
        done = command("prepare", "--stage", "pretrain", "--run-dir", run, "--text", folder, *tiny())
        metas += [(path.parent.name, path.read_bytes()) for path in run.rglob("meta.json")]
        (folder / "deploy_key").write_text(KEY)
    assert "deploy_key" in done.out + done.err and metas[0] == metas[1]
    holders = [path.name for path in run.rglob("*") if path.is_file() and b"deploy_key" in path.read_bytes()]
    assert holders == ["left_out.json"]

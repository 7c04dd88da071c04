"""Recognises private keys and credentials, which a small model would learn by heart and recite."""

import re
from typing import Any

REASON = "private keys and credentials"

_NAME = re.compile(
    r".*\.(env(\.(?!md$|txt$|py$|[jt]s$)\w+)?|pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|tfvars|tfstate|kubeconfig|token)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|_?netrc|pgpass(\.conf)?|htpasswd|pypirc|npmrc|kubeconfig"
    r"|(.*[._-])?(credentials?|creds|secrets?|token|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|conf|properties|xml))?"
)
# A list of passwords has no form to know it by, but a story may have such a name too.
_SUSPECT_NAME = re.compile(
    r"(.*[ ._-])?(credentials?|creds|secrets?|pass(words?|wd|phrases?)|logins|keys|tokens?|api[ _-]?key|recovery.codes)"
    r"([ ._-]\w+)?\.(txt|md|csv|tsv|sheet)|passwords?|keys"
)
_RANDOM = r"(?=[\w-]{0,60}[A-Z0-9])(?=[\w-]{0,60}[a-wyz])"  # unlike a placeholder such as ghp_xxxx
# Each is tried only on a text that holds its mark, which is found far more quickly. A key's heading is only a mention.
_KEYS = {
    mark: re.compile(mark + rest, re.ASCII)
    for mark, rest in {
        "PRIVATE KEY": r"(?: BLOCK)? ?-{4,5}(?s:(?!-----END).){0,400}?(?!(.)\1{3})[A-Za-z0-9+/]{40}",
        "PuTTY-User-Key-File-": r"\d: \S+\s+Encryption",
        "AGE-SECRET-KEY-1": r"[A-Z0-9]{50}",
        "-----BEGIN OpenVPN Static key V1-----": r"\s+[0-9a-f]{32}",
        "_": rf"((?<=\bgh[pousr]_)|(?<=\bgithub_pat_)|(?<=\bhf_)|(?<=\bnpm_)|(?<=\b[sr]k_live_)){_RANDOM}[^\W_]{{22}}",
        "-": rf"((?<=\bsk-)(?=[\w-]{{32}})|(?<=\bglpat-)|(?<=\bxox[abps]-))(?=[\w-]{{0,60}}[A-Z]){_RANDOM}[\w-]{{20}}",
    }.items()
}
_SECRET_NAME = r"pass(word|wd|phrase)?|pwd|secret|token|auth|(secret|access|api|private|account|client)[_-]?key(-data)?"
_SECRET_SETTING = re.compile(
    rf"""(^[ \t-]*(export )?["']?|[{{,]\s*")([\w./:-]{{0,80}}[_.-]|[a-z]{{0,20}}(?-i:(?=[A-Z])))?({_SECRET_NAME})"""
    r"""["']? *[:=] *["']?(?!(true|false|none|null|required|optional|string)\b|\d+\.\d)"""
    r"""[^\s"'$<{(\[][^\s"'(\[]{4,}["']?"""
    r"""(?=[,}]|\s*$| +#)|^[\w "':=-]{0,80}://[^\s:/@]{0,80}:[^\s/@$<{]{3,200}@""",
    re.IGNORECASE | re.MULTILINE,
)
_PASSPHRASE = re.compile(
    r"""^[ \t]*["']?[\w.-]{0,80}(pass(word|wd)["']? *(=|: *(?=["']))|passphrase["']? *[:=])"""
    r""" *["']?\w[^\n(\[]{4,200}$""",
    re.IGNORECASE | re.MULTILINE,
)
_SECRET_VARIABLE = re.compile(
    r"^[ \t]*(export |set |\$env:)?[A-Z0-9_]{0,80}(PASS(WORD|WD|PHRASE)|SECRET|_PASS|_TOKEN|_KEY)="
    r"""["']?(?!(?i:your|xxx))[^\s"'$<{(\[`%/~.][^\s"'(\[]{4}""",
    re.MULTILINE,
)
# A line that ends like a sentence, or has five words in a row (or ten signs of a script without spaces) and no label.
_SENTENCE = re.compile(r"""[^=]*[^\W\d][.!?,;…。！？]["”’']?\s*$|[^:=]*?((\b[^\W\d]+,? ){4}|[\u0e00-\u9fff]{10})""")
_SETTING = re.compile(r"""[\s{-]*(export )?(["']?[\w./:@-]{1,80}["']? *[:=]|[#;\[\]{}]|-|"[^"]*",?$|$)""")
_DATA_FIELD = re.compile(r'"(text|content|role|from|prompt|question|instruction|title)" *:|^(user|q|human):.* \w+ ')
_WHOLE_FILE = re.compile(
    r"(?>(#.*\n|\s)*)(machine \S+|default)\s+(login \S+\s+)?password \S"  # netrc
    r"|(?>(#.*\n)*)[\w.*-]+:(\d+|\*):[^\s:]+:[^\s:]+:\S+$"  # pgpass
    r"|(?=.*\b(user ?name|login_username|access key id)\b)(.*,)?\"?(login_)?(password|secret access key)\"?(,.*)?$"
    r"|(?=\S*\d)(?=\S*[a-z])[\w+/=.-]{32,}\s*\Z",  # a lone token
    re.IGNORECASE | re.MULTILINE,
)


def has_credential_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name.lower()))


def is_secret(name: str, head: str) -> bool:
    """Tell whether a file that begins with `head` keeps secrets, unlike prose and code that speak of them."""
    lines = [line for line in head.split("\n") if line.strip()]
    if _SUSPECT_NAME.fullmatch(name.lower()) or ("=" in head and _SECRET_VARIABLE.search(head)):
        prose = sum(len(line) for line in lines if line[0] != "#" and _SENTENCE.match(line[:1000]))
        if 2 * prose < sum(len(line) for line in lines if line[0] != "#"):
            return True
    is_settings = all(map(_SETTING.match, lines[:-1] or lines)) and not _DATA_FIELD.search(head.lower())
    if is_settings and (_SECRET_SETTING.search(head) or _PASSPHRASE.search(head) or holds_key(head)):
        return True
    return bool(_WHOLE_FILE.match(head[:4096]))


def holds_key(content: str | list[Any]) -> bool:
    """Tell whether a private key or a service's access token stands anywhere in a text, a chat or a note."""
    parts = [content] if isinstance(content, str) else content
    text = "\n".join([part["content"] if isinstance(part, dict) else str(part) for part in parts])
    text = text.replace("\\n", "\n") if "\\" in text else text  # as in JSON
    return any(_KEYS[mark].search(text) for mark in _KEYS if mark in text)

"""A made-up NATS operator, account and user, as `nsc` would create them."""

import base64
import json
import os

import nkeys

_CREDENTIALS = """-----BEGIN NATS USER JWT-----
{jwt}
------END NATS USER JWT------

-----BEGIN USER NKEY SEED-----
{seed}
------END USER NKEY SEED------
"""


def write_credentials(folder):
    """Returns a server's configuration file, and a credentials file that the server accepts."""
    folder.mkdir(exist_ok=True)
    prefixes = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    seeds = [nkeys.encode_seed(os.urandom(32), prefix) for prefix in prefixes]
    operator, account, user = (nkeys.from_seed(bytearray(seed)) for seed in seeds)
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = _jwt(operator, account, type="account", limits=unlimited | {"conn": -1})
    (configuration := folder / "nats.conf").write_text(
        f"operator: {_jwt(operator, operator, type='operator')}\nresolver: MEMORY\n"
        f"resolver_preload: {{ {account.public_key.decode()}: {account_jwt} }}\n"
    )
    (credentials := folder / "user.creds").write_text(
        _CREDENTIALS.format(
            jwt=_jwt(account, user, type="user", **unlimited), seed=seeds[2].decode()
        )
    )
    return configuration, credentials


def _jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iat": 1, "iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": claims | {"version": 2}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()

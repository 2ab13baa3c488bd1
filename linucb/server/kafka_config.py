"""The job's --kafka-config, which is written for the Java client, as settings for librdkafka."""

import hashlib
import io
import logging
import re
from pathlib import Path

import javaproperties
from confluent_kafka import KafkaException, Producer
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import pkcs12

from linucb.errors import UsageError
from linucb.io import storage
from linucb.stream.brokers.registry import looked_up

PATIENCE = 5  # seconds
# A failure shows in a delivery's report, and the client would repeat it on standard error without end.
SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)
_DEFAULTS = {"linger.ms": "1", "message.timeout.ms": str(1000 * PATIENCE), "message.max.bytes": str(2**22)}
_OURS = {"acks": "all", "enable.idempotence": "true", "allow.auto.create.topics": "false"}
# A consumer's settings, those that go against ours, and those that mean something else to librdkafka.
_NOT_FOR_US = re.compile(
    r"(schema\.registry|basic\.auth|config\.providers|max\.poll|max\.in\.flight|group|transactional)\b.*"
    r"|retries|ssl\.cipher\.suites"
)
_JAAS_OPTION = re.compile(r"""(\w+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;]+))""")
_JAAS_NAMES = {
    "username": "sasl.username",
    "password": "sasl.password",
    "clientId": "sasl.oauthbearer.client.id",
    "clientSecret": "sasl.oauthbearer.client.secret",
    "scope": "sasl.oauthbearer.scope",
}
_PEM_BLOCK = re.compile(r"(-----BEGIN [A-Z0-9 ]+-----)(.*?)(-----END [A-Z0-9 ]+-----)", re.DOTALL)
_JKS_MAGIC, _JKS_KEY_ENTRY = b"\xfe\xed\xfe\xed", 1
_Store = tuple[PrivateKeyTypes | None, list[x509.Certificate]]


def client_settings(path: str | None) -> dict[str, str]:
    try:
        properties = javaproperties.loads(storage.read_bytes(storage.absolute(path)).decode()) if path else {}
    except ValueError:
        raise UsageError(f"{path} is not a properties file in UTF-8, with a NAME=VALUE a line") from None
    try:
        given = {
            name: looked_up(text).strip()
            for name, text in properties.items()
            if not _NOT_FOR_US.fullmatch(name)
        }
    except (OSError, KeyError) as error:
        raise UsageError(f"--kafka-config refers to a secret that is not there: {error}") from None
    for name, *spellings in _JAAS_OPTION.findall(given.pop("sasl.jaas.config", "")):
        if name in _JAAS_NAMES:
            given[_JAAS_NAMES[name]] = re.sub(r"\\(.)", r"\1", "".join(spellings))
    if "sasl.oauthbearer.token.endpoint.url" in given:
        given.setdefault("sasl.oauthbearer.method", "oidc")
    if given.get("ssl.endpoint.identification.algorithm") == "":
        given["ssl.endpoint.identification.algorithm"] = "none"
    rest = {
        name: text for name, text in given.items() if text and not re.match(r"ssl\.(key|trust)store", name)
    }
    return _known(_DEFAULTS | rest | _certificates(given) | _OURS)


def _known(settings: dict[str, str]) -> dict[str, str]:
    """Without those that librdkafka lacks. The Java client, too, passes over a name that it does not know."""
    while True:
        try:
            Producer({**settings, "bootstrap.servers": "", "logger": SILENT})
            return settings
        except KafkaException as error:
            cause = error.args[0].str()
        unknown = re.match(r'No such configuration property: "(.*)"', cause)
        if not (unknown and settings.pop(unknown[1], None)):
            raise UsageError(f"the server's Kafka client cannot use --kafka-config: {cause}")


def _certificates(given: dict[str, str]) -> dict[str, str]:
    """The trust store and the key store, as PEM."""
    settings = {}
    for kind, name in (("truststore", "ssl.ca.pem"), ("keystore", "ssl.certificate.pem")):
        try:
            key, chain = _store(given, f"ssl.{kind}")
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"the certificates of ssl.{kind} in --kafka-config cannot be read: {error}"
            ) from None
        if chain:
            settings[name] = b"".join(one.public_bytes(serialization.Encoding.PEM) for one in chain).decode()
        if key:
            settings["ssl.key.pem"] = key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ).decode()
    return settings


def _store(given: dict[str, str], prefix: str) -> _Store:
    """Its kind goes by its content, as in Java, whose `keytool` writes PKCS #12 under any name."""
    inline = "".join(
        given.get(f"{prefix}.{part}", "") for part in ("key", "certificate.chain", "certificates")
    )
    location, password = given.get(f"{prefix}.location"), given.get(f"{prefix}.password", "")
    if not (inline or location):
        return None, []
    data = inline.encode() or Path(location or "").read_bytes()
    key_password = given.get("ssl.key.password", "") if prefix == "ssl.keystore" else None
    if data.startswith(_JKS_MAGIC):
        return _jks(data, None if key_password is None else key_password or password)
    if b"-----BEGIN" in data:
        # A properties file joins the lines of a value.
        blocks = _PEM_BLOCK.findall(data.decode(errors="replace"))
        pem = "".join("\n".join([begin, *body.split(), end, ""]) for begin, body, end in blocks).encode()
        chain = x509.load_pem_x509_certificates(pem)
        if key_password is None:
            return None, chain
        secret = key_password.encode() if b"ENCRYPTED" in pem else None
        return serialization.load_pem_private_key(pem, secret), chain
    key, own, others = pkcs12.load_key_and_certificates(data, password.encode() or None)
    return None if key_password is None else key, [*([own] if own else []), *others]


def _jks(data: bytes, key_password: str | None) -> _Store:
    """Java's own format: given a password, its first key with its chain, and otherwise all certificates."""
    file = io.BytesIO(data[8:])

    def number(size: int) -> int:
        return int.from_bytes(file.read(size))

    def certificate() -> x509.Certificate:
        file.read(number(2))  # its type
        return x509.load_der_x509_certificate(file.read(number(4)))

    found = []
    for _ in range(number(4)):
        is_key = number(4) == _JKS_KEY_ENTRY
        file.read(number(2) + 8)  # its alias and date
        sealed = file.read(number(4)) if is_key else b""
        chain = [certificate() for _ in range(number(4) if is_key else 1)]
        if is_key and key_password is not None:
            return _unsealed(sealed, key_password), chain
        found += chain
    return None, found


def _unsealed(sealed: bytes, password: str) -> PrivateKeyTypes:
    """In DER, after the algorithm: a salt, the key under a stream of SHA-1 digests, and a checksum."""

    def content_at(start: int) -> int:
        length = sealed[start + 1]
        return start + 2 + (length - 128 if length > 128 else 0)

    algorithm = content_at(0)
    body = sealed[content_at(content_at(algorithm) + sealed[algorithm + 1]) :]
    secret, stream, hidden = password.encode("utf-16-be"), body[:20], body[20:-20]
    while len(stream) < 20 + len(hidden):
        stream += hashlib.sha1(secret + stream[-20:]).digest()
    key = bytes(a ^ b for a, b in zip(hidden, stream[20:], strict=False))
    if hashlib.sha1(secret + key).digest() != body[-20:]:
        raise ValueError("the password of its key is wrong")
    return serialization.load_der_private_key(key, None)

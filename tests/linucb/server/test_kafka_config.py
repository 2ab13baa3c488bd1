"""The job's Kafka settings, as the server's client takes them. The tests on Flink have a real broker."""

import socket
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from linucb import UsageError
from linucb.server.config import Topics
from linucb.server.kafka import KafkaLog
from linucb.server.kafka_config import client_settings
from linucb.stream.brokers.topics import as_topic
from tests.serving import installed


def settings_of(folder, text):
    (folder / "kafka.properties").write_text(text)
    return client_settings(str(folder / "kafka.properties"))


def test_a_login_for_the_java_client_serves_too(tmp_path, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "open sesame")
    settings = settings_of(
        tmp_path,
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\n"
        '  username="shop" password="${env:KAFKA_PASSWORD}";\n'
        "acks=0\nmax.poll.records=5\n",
    )
    expected = {
        "sasl.username": "shop",
        "sasl.password": "open sesame",
        "acks": "all",
    }
    assert expected.items() <= settings.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ssl.truststore.location=a.jks", "certificates of ssl.truststore.*a.jks"),
        ("ssl.key.password=${env:LINUCB_NOT_SET}", "LINUCB_NOT_SET"),
        ("ssl.truststore.certificates=junk", "certificates of ssl.truststore"),
        ("security.protocol=other", "security.protocol"),
    ],
)
def test_a_setting_that_cannot_be_used_is_named(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        settings_of(tmp_path, text)


@pytest.mark.parametrize("login", ["username='shop' password='s3'", "username=shop password = s3"])
def test_a_file_as_kafkas_manual_writes_it_is_taken(tmp_path, login):
    settings = settings_of(
        tmp_path,
        f"sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required {login}; \n"
        "security.protocol=SASL_SSL \nsasl.mechanism=PLAIN\nssl.keystore.type=JKS\nssl.truststore.type=JKS\n"
        "ssl.endpoint.identification.algorithm=\nssl.enabled.protocols=TLSv1.2,TLSv1.3\nretries=0\n"
        "key.serializer=org.apache.kafka.common.serialization.StringSerializer\nbuffer.memory=33554432\n"
        "max.request.size=2000000\nauto.offset.reset=earliest\ninterceptor.classes=a.B\nssl.protocol=TLS\n"
        "partitioner.class=a.B\nclient.dns.lookup=use_all_dns_ips\nsession.timeout.ms=45000\n",
    )
    expected = {"sasl.username": "shop", "sasl.password": "s3", "security.protocol": "SASL_SSL"}
    assert (expected | {"ssl.endpoint.identification.algorithm": "none"}).items() <= settings.items()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["JKS", "PKCS12"])
def test_the_stores_that_keytool_writes_are_read(tmp_path, kind):
    def keytool(store, *words):
        common = "-keystore", store, "-storetype", kind, "-storepass", "sesame", "-alias", "shop", "-noprompt"
        subprocess.run([installed("keytool"), *words, *common], cwd=tmp_path, check=True, capture_output=True)

    keytool("key.jks", "-genkeypair", "-keyalg", "RSA", "-dname", "CN=shop", "-keypass", "sesame")
    keytool("key.jks", "-exportcert", "-rfc", "-file", "ca.pem")
    keytool("trust.jks", "-importcert", "-file", "ca.pem")
    text = "security.protocol=SSL\n" + "".join(
        f"ssl.{name}store.location={tmp_path}/{name}.jks\nssl.{name}store.password=sesame\n"
        for name in ("key", "trust")
    )
    settings = settings_of(tmp_path, text)
    certificate = x509.load_pem_x509_certificate((tmp_path / "ca.pem").read_bytes())
    for name in ("ssl.ca.pem", "ssl.certificate.pem"):
        assert x509.load_pem_x509_certificates(settings[name].encode()) == [certificate]
    key = load_pem_private_key(settings["ssl.key.pem"].encode(), None)
    assert key.public_key() == certificate.public_key()
    with pytest.raises(UsageError, match="password"):
        settings_of(tmp_path, text.replace("sesame", "wrong"))

    inline = {"keystore.key": "ssl.key.pem", "keystore.certificate.chain": "ssl.certificate.pem"}
    text = "".join(f"ssl.{java}={' '.join(settings[ours].split())}\n" for java, ours in inline.items())
    text += f"security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={tmp_path}/ca.pem"
    assert settings_of(tmp_path, text) == settings


@pytest.mark.slow
def test_a_brokers_bad_certificate_is_reported_as_one(tmp_path):
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=other -keyout key.pem -out own.pem"
    subprocess.run([installed("openssl"), *words.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "own.pem", tmp_path / "key.pem")
    listener = socket.create_server(("127.0.0.1", 0))  # left open, since the client never stops trying

    def shake_hands():
        while True:
            with suppress(OSError):
                context.wrap_socket(listener.accept()[0], server_side=True).close()

    threading.Thread(target=shake_hands, daemon=True).start()
    topic = as_topic(f"kafka://127.0.0.1:{listener.getsockname()[1]}/t")
    log = KafkaLog(Topics(topic, topic, settings_of(tmp_path, "security.protocol=SSL")))
    log.tend()
    assert "certificate verify failed" in log.problem

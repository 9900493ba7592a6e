"""A private certificate authority, and the checks of what it issues."""

import datetime
import hashlib
import ipaddress
import socket
import textwrap
from typing import Any, NamedTuple

from fastkl.extras import require

_EARLIER_HOST = "coordinator.fastkl.invalid"
"""The coordinator's name in a network of release 0.2.0, whose authority names no host."""
_AUTHORITY_DAYS = 20 * 365
_CLOCK_SKEW = datetime.timedelta(days=1)


class Credentials(NamedTuple):
    """A private key and its certificate, both as PEM."""

    key: bytes
    certificate: bytes


class Identity(NamedTuple):
    """What a certificate says of its holder."""

    name: str
    serial: str
    begins: datetime.datetime
    expires: datetime.datetime

    def lapse(self) -> str | None:
        """Why the certificate is not valid at this moment, or None if it is."""
        now = _now()
        if now > self.expires:
            return f"expired on {self.expires:%Y-%m-%d}"
        if now < self.begins:
            return f"is not valid before {self.begins:%Y-%m-%d}, so this host's clock may be wrong"
        return None


class Request(NamedTuple):
    """A member's wish for a certificate, which holds nothing secret."""

    name: str
    public_key: Any

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.public_key)


def new_request(name: str) -> tuple[bytes, bytes]:
    """A new private key, and a PKCS #10 request for its certificate, both as PEM."""
    key, builder = _new_key(), _module("x509").CertificateSigningRequestBuilder()
    return _private_pem(key), _signed(builder.subject_name(_name(name)), key)


def read_request(pem: bytes) -> Request:
    """Only the name and the key are taken from it, so it can't ask for any right."""
    x509 = _module("x509")
    try:
        request = x509.load_pem_x509_csr(pem)
        (name,) = request.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        key, whole = request.public_key(), request.is_signature_valid
    except (ValueError, x509.InvalidVersion, _module("exceptions").UnsupportedAlgorithm):
        raise ValueError("it is not the text that fastkl network request writes") from None
    if not whole:
        raise ValueError("it has been changed since it was signed")
    if getattr(getattr(key, "curve", None), "name", None) != "secp256r1":
        raise ValueError("its key is not on the curve P-256, as fastkl network request makes them")
    return Request(name.value, key)


def new_authority(host: str) -> Credentials:
    """Its certificate, which every member has, names the coordinator's host."""
    x509, key = _module("x509"), _new_key()
    name = _name(f"fastkl network {x509.random_serial_number():040x}")
    builder = (
        _builder(name, name, key.public_key(), _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(authority=True), critical=True)
        .add_extension(_alternative_name(host), critical=False)
    )
    return Credentials(_private_pem(key), _signed(builder, key))


def coordinator_host(authority: bytes) -> str:
    """The name or IP address that the coordinator's certificate has, spelt as gRPC compares it."""
    x509 = _module("x509")
    try:
        extensions = _certificate(authority).extensions
        (name,) = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return _EARLIER_HOST
    if isinstance(name.value, ipaddress.IPv6Address):
        return f"[{socket.inet_ntop(socket.AF_INET6, name.value.packed)}]"
    return str(name.value)


def issue(authority: Credentials, name: str, days: int, serves: bool) -> Credentials:
    """A new key and its certificate."""
    key = _new_key()
    certificate = certify(authority, Request(name, key.public_key()), days, serves)
    return Credentials(_private_pem(key), certificate)


def certify(authority: Credentials, request: Request, days: int, serves: bool) -> bytes:
    """A certificate that is good for a TLS server or for a client, never both."""
    x509, (name, key), signer = _module("x509"), request, _private_key(authority.key)
    usages = x509.oid.ExtendedKeyUsageOID
    usage = usages.SERVER_AUTH if serves else usages.CLIENT_AUTH
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    builder = (
        _builder(_name(name), _certificate(authority.certificate).subject, key, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(authority=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        .add_extension(signer_id, critical=False)
    )
    if serves:
        host = _alternative_name(coordinator_host(authority.certificate))
        builder = builder.add_extension(host, critical=False)
    return _signed(builder, signer)


def identity(certificate: bytes) -> Identity:
    read = _certificate(certificate)
    (name,) = read.subject.get_attributes_for_oid(_module("x509").NameOID.COMMON_NAME)
    serial = f"{read.serial_number:040x}"
    return Identity(name.value, serial, read.not_valid_before_utc, read.not_valid_after_utc)


def holder_fingerprint(certificate: bytes) -> str:
    return _fingerprint(_certificate(certificate).public_key())


def spoken(digest: str) -> str:
    """128 bits of it, in groups that can be read out."""
    return " ".join(textwrap.wrap(digest[:32], 4))


def issued_by(certificate: bytes, authority: bytes) -> bool:
    try:
        _certificate(certificate).verify_directly_issued_by(_certificate(authority))
    except (ValueError, TypeError, _module("exceptions").InvalidSignature):
        return False
    return True


def key_fits(credentials: Credentials) -> bool:
    """Whether the key is the one that the certificate vouches for."""
    try:
        public = _private_key(credentials.key).public_key()
    except (ValueError, TypeError):
        return False
    return bool(public == _certificate(credentials.certificate).public_key())


def sign(key: bytes, statement: bytes) -> bytes:
    return bytes(_private_key(key).sign(statement, _ecdsa()))


def has_signed(certificate: bytes, statement: bytes, signature: bytes) -> bool:
    try:
        _certificate(certificate).public_key().verify(signature, statement, _ecdsa())
    except _module("exceptions").InvalidSignature:
        return False
    return True


def _fingerprint(public_key: Any) -> str:
    formats = _module("hazmat.primitives.serialization")
    encoded = public_key.public_bytes(
        formats.Encoding.DER, formats.PublicFormat.SubjectPublicKeyInfo
    )
    return spoken(hashlib.sha256(encoded).hexdigest())


def _ecdsa() -> Any:
    hashes = _module("hazmat.primitives.hashes")
    return _module("hazmat.primitives.asymmetric.ec").ECDSA(hashes.SHA256())


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _module(name: str) -> Any:
    return require(f"cryptography.{name}", "network")


def _new_key() -> Any:
    curves = _module("hazmat.primitives.asymmetric.ec")
    return curves.generate_private_key(curves.SECP256R1())


def _private_key(pem: bytes) -> Any:
    return _module("hazmat.primitives.serialization").load_pem_private_key(pem, password=None)


def _certificate(pem: bytes) -> Any:
    return _module("x509").load_pem_x509_certificate(pem)


def _name(common_name: str) -> Any:
    x509 = _module("x509")
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _alternative_name(host: str) -> Any:
    x509 = _module("x509")
    try:
        name = x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        name = x509.DNSName(host.lower().removesuffix("."))
    return x509.SubjectAlternativeName([name])


def _key_usage(authority: bool) -> Any:
    return _module("x509").KeyUsage(
        digital_signature=not authority, key_cert_sign=authority, crl_sign=authority,
        content_commitment=False, key_encipherment=False, data_encipherment=False,
        key_agreement=False, encipher_only=False, decipher_only=False,
    )  # fmt: skip


def _builder(subject: Any, issuer: Any, public_key: Any, days: int) -> Any:
    x509, now = _module("x509"), _now()
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _signed(builder: Any, signer: Any) -> bytes:
    signed = builder.sign(signer, _module("hazmat.primitives.hashes").SHA256())
    return bytes(signed.public_bytes(_module("hazmat.primitives.serialization").Encoding.PEM))


def _private_pem(key: Any) -> bytes:
    formats = _module("hazmat.primitives.serialization")
    plain = formats.PrivateFormat.PKCS8, formats.NoEncryption()
    return bytes(key.private_bytes(formats.Encoding.PEM, *plain))

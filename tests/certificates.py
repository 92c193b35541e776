"""A throwaway certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    """`ca` is the path of its own certificate."""

    def __init__(self, folder, name="authority"):
        self._folder, self._name, self._key = folder, name, ec.generate_private_key(ec.SECP256R1())
        signs = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.ca = self._sign(name, self._key, x509.BasicConstraints(True, None), signs)

    def issue(self, host="127.0.0.1"):
        """The paths of a certificate and of its key, for a server or a client."""
        key = ec.generate_private_key(ec.SECP256R1())
        named = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else None
        names = x509.SubjectAlternativeName([named or x509.DNSName(host)])
        cert = self._sign(f"{self._name}-{x509.random_serial_number():x}"[:40], key, names)
        form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        with open(f"{cert}.key", "wb") as file:
            file.write(key.private_bytes(_PEM, *form))
        return cert, file.name

    def member(self, host="127.0.0.1"):
        """Arguments for a Trust."""
        cert, key = self.issue(host)
        return {"tls_cert": cert, "tls_key": key, "tls_ca": self.ca}

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
        serial, public = x509.random_serial_number(), key.public_key()
        builder = x509.CertificateBuilder(
            _name(self._name), _name(subject), public, serial, now - day, now + day
        )
        own = x509.SubjectKeyIdentifier.from_public_key(public)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for each in (*extensions, own, issuer):
            builder = builder.add_extension(each, isinstance(each, x509.BasicConstraints))
        path = self._folder / f"{subject}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        return str(path)

"""SASL handshakes and security layers: DIGEST-MD5 and Kerberos."""

import subprocess


def make_certificate(folder):
    """A self-signed one for 127.0.0.1. Returns its file and its key's."""
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=box -keyout key.pem -out cert.pem"
    )
    names = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:box.invalid"]
    subprocess.run(command.split() + names, cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"

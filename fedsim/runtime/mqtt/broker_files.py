"""`fedsim broker init`: writes a broker's configuration, and a folder of credentials for each client."""

import base64
import getpass
import hashlib
import ipaddress
import os
import re
import secrets
from pathlib import Path
from string import Template

import tomli_w

from fedsim.errors import InputError
from fedsim.runtime.mqtt.access import bracketed
from fedsim.runtime.mqtt.certificates import Authority
from fedsim.scenario.files import shipped

# mosquitto's own number. The passwords are random, so more would only slow every check-in.
_ITERATIONS = 101


def _password_line(user: str, password: str) -> str:
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _ITERATIONS)
    return f"{user}:$7${_ITERATIONS}${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}\n"


def _filled(name: str, **values: object) -> str:
    return Template((shipped("fedsim.broker") / name).read_text()).substitute(values)


def _check(folder: Path, host: str, listen: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: choose another folder, so that no key is lost")
    if not re.fullmatch(r"[A-Za-z0-9.-]{1,253}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*", host):
        raise InputError(f"--host: {host!r} should be a host name or an IP address, without a port")
    try:
        ipaddress.ip_address(listen)
    except ValueError:
        raise InputError(f"--listen: {listen!r} should be an IP address, such as 127.0.0.1") from None


def _file_option(option: str, path: str, by_plugin: bool) -> str:
    """mosquitto 2.1 has moved these options into plug-ins, and version 3 has them only there."""
    return (
        f"global_plugin mosquitto_{option}.so\nplugin_opt_{option} {path}"
        if by_plugin
        else f"{option} {path}"
    )


def write_broker_files(
    folder: Path, host: str, listen: str, port: int, devices: int, certificates: bool
) -> None:
    _check(folder, host, listen)
    authority = Authority()
    passwords = ""
    files = {"authority.key": authority.key, "broker/authority.crt": authority.certificate}
    files["broker/broker.crt"], files["broker/broker.key"] = authority.issue("fedsim broker", [host])
    for user in ("server", *(f"device-{number}" for number in range(devices))):
        access = {"broker": f"mqtts://{bracketed(host)}:{port}", "authority": "authority.crt"}
        if certificates:
            files[f"{user}/client.crt"], files[f"{user}/client.key"] = authority.issue(user)
            access |= {"certificate": "client.crt", "key": "client.key"}
        else:
            access |= {"username": user, "password": secrets.token_urlsafe(24)}
            passwords += _password_line(user, access["password"])
        files[f"{user}/access.toml"] = tomli_w.dumps(access)
        files[f"{user}/authority.crt"] = authority.certificate
    if passwords:
        files["broker/passwords"] = passwords
    files["broker/acl"] = _filled("acl")
    here = (folder / "broker").resolve()
    user = f"user {getpass.getuser()}"
    for name, place, address, account in (
        ("mosquitto.conf", here, listen, user),
        ("mosquitto-3.conf", here, listen, user),
        ("container.conf", "/fedsim", "0.0.0.0", "user root"),  # compose publishes it on `listen` alone
    ):
        by_plugin = name == "mosquitto-3.conf"
        login = (
            f"cafile {place}/authority.crt\nrequire_certificate true\nuse_identity_as_username true"
            if certificates
            else _file_option("password_file", f"{place}/passwords", by_plugin)
        )
        login += "\n" + _file_option("acl_file", f"{place}/acl", by_plugin)
        files[f"broker/{name}"] = _filled(
            "mosquitto.conf", folder=place, listen=address, port=port, login=login, account=account
        )
    files["broker/compose.yaml"] = _filled(
        "compose.yaml", listen=bracketed(listen), port=port, user=f"{os.getuid()}:{os.getgid()}"
    )
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).parent.mkdir(0o700, exist_ok=True)
            (folder / name).touch(0o600)
            (folder / name).write_text(text)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: {error.strerror}") from None

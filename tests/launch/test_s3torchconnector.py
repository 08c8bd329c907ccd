"""s3torchconnector is cached, and the other AWS services keep their endpoints."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.launch.test_env import NO_KEYS, variables
from tests.support.programs import ROOT, require_environment

ROLE_KEYS = b"""<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>of-the-role</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"""

WITH_A_ROLE = """
import botocore.session, s3torchconnector
session = botocore.session.Session()
print(session.get_credentials().access_key)
for service in ("s3", "sso", "sqs"):
    print(session.create_client(service, "eu-west-1").meta.endpoint_url)
"""

# The first process is redirected by start(), after its import; the second by its environment.
TWO_PROCESSES = """
import subprocess, sys, s3torchconnector, cacheproxy
READ = '''
from s3torchconnector import S3MapDataset
print(S3MapDataset.from_objects("s3://data/a", region="us-east-1")[0].read().decode(), flush=True)
'''
cacheproxy.start()
exec(READ)
subprocess.run([sys.executable, "-c", READ], check=True)
"""


class Sts(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(ROLE_KEYS)


@pytest.fixture
def sts():
    with HTTPServer(("127.0.0.1", 0), Sts) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def packages(site, tmp_path):
    """A folder on the user's path, with an empty s3torchconnector in it."""
    folder = tmp_path / "packages"
    (folder / "s3torchconnector").mkdir(parents=True)
    (folder / "s3torchconnector" / "__init__.py").touch()
    site.env["PYTHONPATH"] = f"{folder}{os.pathsep}{ROOT}"
    return folder


def test_a_trainer_gets_its_role_from_sts(site, served, packages, sts, tmp_path):
    daemon = served()
    (tmp_path / "identity").write_text("a-web-identity")
    (tmp_path / "config").write_text(
        f"[default]\nservices = own\n[services own]\nsts =\n  endpoint_url = {sts}\n"
    )
    env = NO_KEYS | {
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/trainer",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "identity"),
    }
    done = site.cacheproxy("run", "--", sys.executable, "-c", WITH_A_ROLE, env=env)
    assert done.stdout.split() == [
        "of-the-role",
        daemon.context.addresses["s3"],
        "https://portal.sso.eu-west-1.amazonaws.com",
        "https://sqs.eu-west-1.amazonaws.com",
    ], done.stderr


def test_the_users_own_sitecustomize_still_runs(site, served, packages):
    served()
    (packages / "sitecustomize.py").write_text("owner = 'the user'")
    script = "import sys; print(sys.modules['sitecustomize'].owner)"
    done = site.cacheproxy("run", "--", sys.executable, "-c", script)
    assert done.stdout == "the user\n", done.stderr


def test_the_path_gains_one_folder_once_and_only_by_default(site, served, packages):
    served()
    path = variables(site)["PYTHONPATH"]
    assert path.partition(os.pathsep)[2] == site.env["PYTHONPATH"]
    assert variables(site, env={"PYTHONPATH": path})["PYTHONPATH"] == path
    assert not {"PYTHONPATH", "AWS_ENDPOINT_URL"} & variables(site, "--no-all-of-aws").keys()


def test_the_real_connector_reads_through_the_daemon(site, served, bucket):
    """It fails if the connector's private client moves."""
    served()
    bucket.put("a", b"body")
    # Where the connector goes if it is not redirected.
    env = {"AWS_ENDPOINT_URL": bucket.endpoint}
    done = site.execute(require_environment("torch"), "-c", TWO_PROCESSES, env=env)
    assert done.stdout == "body\n" * 2, done.stderr
    assert {call.headers["User-Agent"].split()[0] for call in bucket.log} == {"cacheproxy"}

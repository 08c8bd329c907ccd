import socket
from concurrent.futures import ThreadPoolExecutor, wait
from xml.etree import ElementTree

import pytest

from tests.support.daemons import PATIENCE_S

DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n'


@pytest.mark.parametrize(
    ("ending", "root"),
    [
        (b"<CopyObjectResult><ETag>1</ETag></CopyObjectResult>", "CopyObjectResult"),
        (b"<Error><Code>InternalError</Code></Error>", "Error"),
        (b"", "Error"),
    ],
)
def test_a_slow_copy_shows_life_and_then_tells_how_it_ended(open_port, ending, root):
    with socket.create_server(("127.0.0.1", 0)) as origin, ThreadPoolExecutor() as pool:
        origin.settimeout(PATIENCE_S)
        endpoint = f"--s3-endpoint=http://127.0.0.1:{origin.getsockname()[1]}"
        with open_port(endpoint, "--allow-write=s3://data/").connect() as client:
            client.request("PUT", "/data/b", headers={"x-amz-copy-source": "data/a"})
            begun = pool.submit(client.getresponse)
            with origin.accept()[0] as copying:
                copying.recv(65536)
                copying.sendall(b"HTTP/1.1 200 OK\r\nx-amz-version-id: 7\r\n\r\n" + DECLARATION)
                while not wait([begun], timeout=0.01).done:
                    copying.sendall(b" ")
                copying.sendall(ending)
            answer = begun.result()
            assert (answer.status, answer.headers["x-amz-version-id"]) == (200, "7")
            result = ElementTree.fromstring(answer.read())
            assert result.tag.rpartition("}")[2] == root
            if root == "Error":
                assert result.find("RequestId").text == answer.headers["x-amz-request-id"]

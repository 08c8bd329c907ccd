"""Run the simulated bucket until standard input closes, so that it never outlives its parent."""

import argparse
import contextlib
import functools
import gc
import resource
import signal
import ssl
import sys

import msgspec

from cacheproxy._demo.bucket.control import handle_control
from cacheproxy._demo.bucket.faults import Behaviour
from cacheproxy._demo.bucket.listener import Listener
from cacheproxy._demo.bucket.simulated import SimulatedBucket


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--behaviour", default="{}", help='JSON, such as {"latency_s": 0.1}')
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0, help="for jitter and random faults")
    parser.add_argument("--tls-pem", help="a file with a certificate and its key")
    args = parser.parse_args()
    try:
        behaviour = msgspec.json.decode(args.behaviour, type=Behaviour)
        tls = None
        if args.tls_pem:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(args.tls_pem)
        bucket = SimulatedBucket(behaviour, seed=args.seed, port=args.port, tls=tls, keep_log=False)
    except (msgspec.DecodeError, OSError) as error:
        parser.error(str(error))

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _allow_many_connections()
    # Full collections over many objects would show as latency that nobody asked for.
    gc.freeze()
    gc.set_threshold(50_000)
    control = Listener(functools.partial(handle_control, bucket))
    print(f"serving {bucket.endpoint} control http://127.0.0.1:{control.port}", file=sys.stderr)
    sys.stdin.read()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


if __name__ == "__main__":
    main()

"""An entry point that puts every rank on GPU 0, with real NCCL between them."""

import os

from serve.main import main


def share_one_card():
    """NCCL refuses two ranks on one card unless it takes them for two hosts."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_IB_DISABLE="1")


if __name__ == "__main__":
    share_one_card()
    main()

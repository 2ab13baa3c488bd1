#!/bin/sh
# Beam's PROCESS environment takes one executable and no arguments, hence this wrapper.

# Beam and gRPC copy each block many times. By default glibc would hand every copy's memory back to the system,
# and take a page fault for each 4 kB of the next.
keep=glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x20000000
export GLIBC_TUNABLES="$keep:glibc.malloc.hugetlb=1${GLIBC_TUNABLES:+:$GLIBC_TUNABLES}"
exec "${LINUCB_PYTHON:-python3}" -P -m pipeline.runners.flink_worker "$@"

#!/bin/sh
# Beam's PROCESS environment takes one executable and no arguments, hence this wrapper.
exec "${LINUCB_PYTHON:-python3}" -P -m pipeline.runners.flink_worker "$@"

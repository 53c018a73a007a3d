# Lets Turnout read AMD cards. It reads only sysfs, so it needs no device and no ROCm.
services:
  turnout:
    pid: host  # to name the processes that hold memory
    environment: {TURNOUT_SYSFS: /host/sys}
    volumes: [/sys:/host/sys:ro]

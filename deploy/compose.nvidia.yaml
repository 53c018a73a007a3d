# Lets Turnout read NVIDIA cards. It needs the NVIDIA Container Toolkit on the host.
services:
  turnout:
    pid: host  # to name the processes that hold memory
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

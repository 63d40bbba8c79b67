# Alibaba's cluster-trace-gpu-v2023, which is not in this repository.
trace:
  nodes: ../../../shared/data/openb/openb_node_list_gpu_node.csv
  pods: ../../../shared/data/openb/openb_pod_list_default.csv

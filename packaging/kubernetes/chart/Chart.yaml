apiVersion: v2
name: rocecc
description: Userspace congestion control for RDMA over Converged Ethernet
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.23.0-0"

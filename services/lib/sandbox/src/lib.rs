//! A real local Kubernetes control plane, and simulated kubelets.

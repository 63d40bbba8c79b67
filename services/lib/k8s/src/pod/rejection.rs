//! What a kubelet's rejection of a pod says about the node and about the pod.

use super::{Phase, raw::Status};

/// Whether the node or the pod is why a kubelet rejected a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RejectionCause {
    /// The kubelet would reject any pod just now.
    #[default]
    Node,
    /// The node lacks something that the pod asks for. That may be the node's fault, or no node may have it.
    NodeOrPod,
    /// The pod asks for something that the kubelet does not allow, which says nothing about other pods.
    Pod,
}

/// `None` unless the kubelet rejected the pod at admission. Each admission rule has its own reason, and the messages
/// share a prefix.
pub(super) fn cause(status: &Status) -> Option<RejectionCause> {
    if status.phase != Phase::Failed {
        return None;
    }
    let has_prefix = status.message.starts_with("Pod was rejected");
    match status.reason.as_str() {
        "TopologyAffinityError" | "UnexpectedAdmissionError" | "SMTAlignmentError" => {
            Some(RejectionCause::NodeOrPod)
        }
        reason if reason.starts_with("OutOf") => Some(RejectionCause::NodeOrPod),
        // A running pod that the kubelet evicts or shuts down has some of the reasons below too.
        _ if !has_prefix => None,
        "NodeShutdown" | "InvalidNodeInfo" => Some(RejectionCause::Node),
        "Evicted" | "VolumeAttachmentLimitExceeded" => Some(RejectionCause::NodeOrPod),
        _ => Some(RejectionCause::Pod),
    }
}

#[cfg(test)]
mod tests {
    use super::{RejectionCause::*, *};

    #[test]
    fn only_some_reasons_are_about_the_node() {
        for (reason, message, want) in [
            ("NodeShutdown", "Pod was rejected: the node is shutting down", Some(Node)),
            ("OutOfnvidia.com/gpu", "", Some(NodeOrPod)),
            ("Evicted", "Pod was rejected: The node had condition: [DiskPressure]", Some(NodeOrPod)),
            ("Evicted", "The node was low on resource: memory", None),
            ("SysctlForbidden", "Pod was rejected: forbidden sysctl", Some(Pod)),
            ("NewInALaterKubelet", "Pod was rejected: why", Some(Pod)),
            ("", "", None),
        ] {
            let status = Status {
                phase: Phase::Failed,
                reason: reason.into(),
                message: message.into(),
                ..Status::default()
            };
            assert_eq!(cause(&status), want, "{reason}: {message}");
        }
    }
}

//! A Binding in Kubernetes' protobuf encoding.
//!
//! The API server limits how fast pods are bound, and protobuf costs it less to decode than JSON.

use std::collections::BTreeMap;

use prost::Message;

pub(crate) const CONTENT_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

/// Kubernetes' `runtime.Unknown`. Its second field is bytes there, which is the same on the wire.
#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = 1)]
    type_meta: TypeMeta,
    #[prost(message, required, tag = 2)]
    binding: Binding,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 1)]
    api_version: String,
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct Binding {
    #[prost(message, required, tag = 1)]
    metadata: ObjectMeta,
    #[prost(message, required, tag = 2)]
    target: ObjectReference,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 5)]
    uid: String,
    #[prost(btree_map = "string, string", tag = 12)]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct ObjectReference {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(string, tag = 3)]
    name: String,
}

pub(crate) fn encode(name: &str, uid: &str, node: &str, annotations: BTreeMap<String, String>) -> Vec<u8> {
    let envelope = Envelope {
        type_meta: TypeMeta { api_version: "v1".into(), kind: "Binding".into() },
        binding: Binding {
            metadata: ObjectMeta { name: name.into(), uid: uid.into(), annotations },
            target: ObjectReference { kind: "Node".into(), name: node.into() },
        },
    };
    [MAGIC, &envelope.encode_to_vec()].concat()
}

/// The annotations in a request that [`PodId::bind`](crate::PodId::bind) sent. `None` for any other body.
pub fn annotations_of_bind(body: &[u8]) -> Option<BTreeMap<String, String>> {
    let Envelope { type_meta, binding } = Envelope::decode(body.strip_prefix(MAGIC)?).ok()?;
    (type_meta.kind == "Binding").then_some(binding.metadata.annotations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binding_has_kubernetes_field_numbers() {
        let annotations = BTreeMap::from([("k".into(), "v".into())]);
        let body = encode("p", "u", "n", annotations.clone());
        let want: [&[u8]; 4] = [
            b"k8s\0",
            b"\x0a\x0d\x0a\x02v1\x12\x07Binding",
            b"\x12\x1b\x0a\x0e\x0a\x01p\x2a\x01u\x62\x06\x0a\x01k\x12\x01v",
            b"\x12\x09\x0a\x04Node\x1a\x01n",
        ];
        assert_eq!(body, want.concat());
        assert_eq!(annotations_of_bind(&body), Some(annotations));
        for other in [&b"{}"[..], MAGIC, &body[..body.len() - 1]] {
            assert_eq!(annotations_of_bind(other), None);
        }
    }
}

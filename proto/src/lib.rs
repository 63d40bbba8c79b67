//! Ullage's protobuf APIs. The .proto files beside this crate are the reference.

/// Every file's descriptor, encoded for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Every method, as `package.Service/Method`.
pub const METHODS: &[&str] = include!(concat!(env!("OUT_DIR"), "/methods.rs"));

/// Generated code refers to other packages by their whole paths, so the modules nest as the packages do.
#[allow(missing_docs, unreachable_pub, clippy::doc_lazy_continuation, clippy::large_enum_variant)]
mod packages {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use packages::{
    k8s::io::kubelet::pkg::apis::dra::v1 as dra,
    pluginregistration as registration,
    reporterplugin::v1alpha1 as plugin,
    ullage::{
        cache::v1 as cache, informer::v1 as informer, reclaimer::v1 as reclaimer, reporter::v1 as reporter,
        unitplugin::v1 as unit_plugin,
    },
    v1 as pod_resources,
};

/// The type that a reporter plugin gives when it registers.
pub const PLUGIN_TYPE: &str = "ReporterPlugin";

/// The version of the plugin API in [`plugin`].
pub const PLUGIN_VERSION: &str = "v1alpha1";

impl plugin::ReportContent {
    /// Content for the node's CustomNodeResource.
    pub fn for_cnr(field: Vec<plugin::ReportField>) -> Self {
        let [group, version, kind] =
            ["node.katalyst.kubewharf.io", "v1alpha1", "CustomNodeResource"].map(Into::into);
        Self { group_version_kind: Some(plugin::GroupVersionKind { group, version, kind }), field }
    }
}

//! Compiles the .proto files with protox, so that a build needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILES: [&str; 19] = [
    "kubelet/dra/plugin.proto",
    "kubelet/pod_resources.proto",
    "pluginregistration/registration.proto",
    "reporterplugin/v1alpha1/plugin.proto",
    "ullage/cache/v1/basics.proto",
    "ullage/cache/v1/cache.proto",
    "ullage/cache/v1/devices.proto",
    "ullage/cache/v1/pods.proto",
    "ullage/cache/v1/queues.proto",
    "ullage/cache/v1/state.proto",
    "ullage/cache/v1/status.proto",
    "ullage/cache/v1/storage.proto",
    "ullage/cache/v1/unit.proto",
    "ullage/informer/v1/informer.proto",
    "ullage/informer/v1/objects.proto",
    "ullage/informer/v1/topology.proto",
    "ullage/reclaimer/v1/reclaimer.proto",
    "ullage/reporter/v1/reporter.proto",
    "ullage/unitplugin/v1/plugin.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let descriptors = protox::compile(FILES, ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut methods = Vec::new();
    for file in &descriptors.file {
        for service in &file.service {
            let prefix = format!("{}.{}", file.package(), service.name());
            methods.extend(service.method.iter().map(|method| format!("{prefix}/{}", method.name())));
        }
    }
    fs::write(out.join("methods.rs"), format!("&{methods:?}"))?;

    tonic_prost_build::configure().btree_map(".").include_file("packages.rs").compile_fds(descriptors)?;
    Ok(())
}

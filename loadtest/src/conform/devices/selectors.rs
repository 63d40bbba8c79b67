//! The device classes and the requests' CEL selectors, each with what it means to the reference allocator.
//!
//! No selector fails on a device of its class. kube-scheduler would give up on the pod, where Ullage rules out the device.

use serde_json::{Value, json};

use super::{inventory::amount, reference::Feature};
use crate::json::text;

pub(super) const GPUS: &str = "gpu.example.com";
pub(super) const NICS: &str = "nic.example.com";
pub(super) const FABRIC: &str = "fabric.example.com";
/// Each extended resource, and the class that serves it. On some nodes a device plugin serves the first.
pub(super) const EXTENDED: [(&str, &str); 3] =
    [("example.com/gpu", "gpu"), ("example.com/large-gpu", "large-gpu"), ("example.com/nic", "nic")];

pub(super) struct Class {
    pub(super) name: &'static str,
    pub(super) driver: &'static str,
    /// The values of the attribute `type` that it takes.
    pub(super) types: &'static [&'static str],
    /// A second selector.
    pub(super) narrowed: Option<&'static Selector>,
}

pub(super) static CLASSES: [Class; 7] = [
    Class { name: "gpu", driver: GPUS, types: &["gpu"], narrowed: None },
    Class { name: "large-gpu", driver: GPUS, types: &["gpu"], narrowed: Some(&SELECTORS[0]) },
    Class { name: "mig", driver: GPUS, types: &["mig"], narrowed: None },
    Class { name: "shared-gpu", driver: GPUS, types: &["shared"], narrowed: None },
    Class { name: "any-gpu", driver: GPUS, types: &["gpu", "shared"], narrowed: None },
    Class { name: "nic", driver: NICS, types: &["nic"], narrowed: None },
    Class { name: "fabric", driver: FABRIC, types: &["fabric"], narrowed: None },
];

impl Class {
    pub(super) fn named(name: &str) -> &'static Self {
        CLASSES.iter().find(|class| class.name == name).unwrap_or(&CLASSES[0])
    }

    pub(super) fn object(&self) -> Value {
        let Self { name, driver, types, narrowed } = self;
        let first = format!("device.driver == '{driver}' && device.attributes['{driver}'].type in {types:?}");
        let expressions = [Some(first.as_str()), narrowed.map(|selector| selector.expression)];
        let selectors = Value::from_iter(expressions.into_iter().flatten().map(cel));
        let resource = EXTENDED.iter().find(|(_, class)| class == name).map(|(resource, _)| resource);
        json!({"metadata": {"name": name}, "spec": {"selectors": selectors, "extendedResourceName": resource}})
    }
}

pub(super) fn cel(expression: &str) -> Value {
    json!({"cel": {"expression": expression}})
}

pub(super) struct Selector {
    pub(super) feature: Feature,
    pub(super) driver: &'static str,
    pub(super) expression: &'static str,
    pub(super) matches: fn(&Value) -> bool,
}

fn gib(device: &Value) -> i64 {
    amount(&device["capacity"]["memory"]["value"]) >> 30
}

fn product(device: &Value) -> &str {
    text(&device["attributes"]["productName"]["string"])
}

fn version(device: &Value) -> &str {
    text(&device["attributes"]["driverVersion"]["version"])
}

fn int(device: &Value, name: &str) -> Option<i64> {
    device["attributes"][name]["int"].as_i64()
}

const fn gpus(feature: Feature, expression: &'static str, matches: fn(&Value) -> bool) -> Selector {
    Selector { feature, driver: GPUS, expression, matches }
}

/// In the order of their precedence, which is not that of their text.
pub(super) const VERSIONS: [&str; 4] = ["535.9.1", "535.104.5", "580.0.0-rc.1", "580.0.0"];
pub(super) const PRODUCTS: [&str; 3] = ["NVIDIA A100-SXM4", "NVIDIA H100 PCIe", "Tesla T4"];

pub(super) static SELECTORS: [Selector; 20] = [
    gpus(
        Feature::CelQuantities,
        "device.capacity['gpu.example.com'].memory.compareTo(quantity('40Gi')) >= 0",
        |it| gib(it) >= 40,
    ),
    gpus(
        Feature::CelQuantities,
        "device.capacity['gpu.example.com'].memory.isLessThan(quantity('42G'))",
        |it| gib(it) < 40,
    ),
    gpus(Feature::CelQuantities, "device.capacity['gpu.example.com'].memory == quantity('40960Mi')", |it| {
        gib(it) == 40
    }),
    gpus(
        Feature::CelQuantities,
        "device.capacity['gpu.example.com'].memory.sub(quantity('10Gi')).asInteger() > 0",
        |it| gib(it) > 10,
    ),
    gpus(
        Feature::CelVersions,
        "device.attributes['gpu.example.com'].driverVersion.isGreaterThan(semver('535.20.0'))",
        |it| version(it) != VERSIONS[0],
    ),
    gpus(
        Feature::CelVersions,
        "device.attributes['gpu.example.com'].driverVersion.compareTo(semver('v580', true)) < 0",
        |it| version(it) != VERSIONS[3],
    ),
    gpus(Feature::CelVersions, "device.attributes['gpu.example.com'].driverVersion.major() == 580", |it| {
        version(it).starts_with("580")
    }),
    gpus(
        Feature::CelStrings,
        "device.attributes['gpu.example.com'].productName.lowerAscii().matches('^nvidia [ah]100')",
        |it| product(it) != PRODUCTS[2],
    ),
    gpus(Feature::CelStrings, "!device.attributes['gpu.example.com'].productName.contains('H100')", |it| {
        product(it) != PRODUCTS[1]
    }),
    gpus(
        Feature::CelStrings,
        "device.attributes['gpu.example.com'].productName.find('[0-9]+').startsWith('10')",
        |it| product(it) != PRODUCTS[2],
    ),
    gpus(Feature::CelLists, "device.attributes['gpu.example.com'].index in [0, 2, 3]", |it| {
        matches!(int(it, "index"), Some(0 | 2 | 3))
    }),
    gpus(
        Feature::CelLists,
        "device.attributes['gpu.example.com'].productName.split(' ').exists(word, word in ['PCIe', 'T4'])",
        |it| product(it) != PRODUCTS[0],
    ),
    gpus(Feature::CelLists, "[int(device.attributes['gpu.example.com'].index), 1].max() == 1", |it| {
        int(it, "index") <= Some(1)
    }),
    gpus(Feature::CelOptionals, "device.attributes['gpu.example.com'].?nvlink.orValue(false)", |it| {
        it["attributes"]["nvlink"]["bool"] == true
    }),
    gpus(Feature::CelOptionals, "!has(device.attributes['example.com'].numa)", |it| {
        it["attributes"]["example.com/numa"].is_null()
    }),
    gpus(
        Feature::CelBind,
        "cel.bind(gpu, device.attributes['gpu.example.com'], gpu.index > 0 || gpu.productName.endsWith('T4'))",
        |it| int(it, "index") > Some(0) || product(it) == PRODUCTS[2],
    ),
    gpus(
        Feature::CelBind,
        "cel.bind(memory, device.capacity['gpu.example.com'].memory, cel.bind(least, quantity('8Gi'), \
         memory.isGreaterThan(least) && memory.isLessThan(least.add(quantity('64Gi')))))",
        |it| (9..72).contains(&gib(it)),
    ),
    Selector {
        feature: Feature::CelOptionals,
        driver: NICS,
        expression: "device.attributes['nic.example.com'][?'rdma'].orValue(true)",
        matches: |it| it["attributes"]["rdma"]["bool"] != false,
    },
    Selector {
        feature: Feature::CelStrings,
        driver: NICS,
        expression: "device.attributes['resource.kubernetes.io'].pcieRoot.substring(8) != '10'",
        matches: |it| it["attributes"]["resource.kubernetes.io/pcieRoot"]["string"] != "pci0000:10",
    },
    Selector {
        feature: Feature::CelLists,
        driver: FABRIC,
        expression: "sets.contains([8, 16], [int(device.attributes['fabric.example.com'].lanes)])",
        matches: |it| int(it, "lanes") >= Some(8),
    },
];

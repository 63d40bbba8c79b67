//! A device, quantities and versions as CEL values.

use std::{any::Any, collections::HashMap};

use cel::{
    ExecutionError,
    common::{
        traits::{Container, Indexer, Iterable, Sizer},
        types::{CelBool, CelInt, CelList, CelMap, CelMapKey, CelString, Kind, MAP_TYPE, Type},
        value::{CowVal, StaticVal, Val},
    },
};

use crate::devices::{Device, Scalar};

type Entries = HashMap<CelMapKey<'static>, Box<dyn Val>>;

/// In thousandths.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CelQuantity(pub(super) i128);

/// It has no build metadata, which comparisons ignore.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CelSemver(pub(super) semver::Version);

macro_rules! opaque {
    ($kind:ty, $name:literal) => {
        impl Val for $kind {
            fn get_type(&self) -> &Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static Type {
                static TYPE: Type = Type::simple_type(Kind::Opaque, $name);
                &TYPE
            }

            fn equals(&self, other: &dyn Val) -> bool {
                other.downcast_ref::<Self>() == Some(self)
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn Any> {
                Some(self)
            }
        }

        impl StaticVal for $kind {}
    };
}

opaque!(CelQuantity, "kubernetes.Quantity");
opaque!(CelSemver, "kubernetes.Semver");

impl CelSemver {
    pub(super) fn parse(text: &str) -> Result<Self, semver::Error> {
        Ok(Self(semver::Version { build: semver::BuildMetadata::EMPTY, ..text.parse()? }))
    }
}

/// Attributes or capacities by domain. Indexing by an unknown domain gives an empty map.
#[derive(Clone, Debug)]
struct ByDomain(CelMap<'static>);

impl ByDomain {
    fn new<'a>(driver: &str, entries: impl Iterator<Item = (&'a str, Box<dyn Val>)>) -> Self {
        let mut domains = HashMap::<&str, Entries>::new();
        for (name, value) in entries {
            let (domain, name) = name.split_once('/').unwrap_or((driver, name));
            domains.entry(domain).or_default().insert(name.to_owned().into(), value);
        }
        let entry = |(domain, names): (&str, Entries)| (domain.to_owned().into(), boxed(CelMap::from(names)));
        Self(Entries::from_iter(domains.into_iter().map(entry)).into())
    }
}

impl Val for ByDomain {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(&self.0)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        Some(&self.0)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(&self.0)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        self.0.equals(other)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }
}

impl Indexer for ByDomain {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        match Indexer::get(&self.0, domain) {
            Err(ExecutionError::NoSuchKey(_)) => Ok(CowVal::owned(CelMap::from(Entries::new()))),
            found => found,
        }
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(domain).map(CowVal::into_owned)
    }
}

/// The variable `device`.
pub(super) fn of_device(device: &Device) -> Box<dyn Val> {
    let driver = device.driver();
    let attributes = device.attributes.iter().filter_map(|attribute| {
        let mut values = attribute.values.iter().map(of_scalar);
        let value =
            if attribute.is_list { boxed(CelList::from(Vec::from_iter(values))) } else { values.next()? };
        Some((attribute.name.as_str(), value))
    });
    let capacities =
        device.capacities.iter().map(|it| (it.name.as_str(), boxed(CelQuantity(it.value.into()))));
    let fields = [
        ("driver", boxed(CelString::from(driver.to_owned()))),
        ("attributes", boxed(ByDomain::new(driver, attributes))),
        ("capacity", boxed(ByDomain::new(driver, capacities))),
        ("allowMultipleAllocations", boxed(CelBool::from(device.is_shareable))),
    ];
    boxed(CelMap::from(Entries::from(fields.map(|(name, value)| (name.into(), value)))))
}

fn of_scalar(scalar: &Scalar) -> Box<dyn Val> {
    match scalar {
        Scalar::Bool(value) => boxed(CelBool::from(*value)),
        Scalar::Int(value) => boxed(CelInt::from(*value)),
        Scalar::Version(text) if let Ok(version) = CelSemver::parse(text) => boxed(version),
        Scalar::String(text) | Scalar::Version(text) => boxed(CelString::from(text.to_string())),
    }
}

fn boxed(value: impl Val + 'static) -> Box<dyn Val> {
    Box::new(value)
}

//! Unit plugins by name.

use serde::de::DeserializeOwned;
use serde_json::Value;
use ullage_model::Name;

use crate::{
    Plugins, RegistryError, UnitPlugin,
    plugins::{DaemonSet, JobLevelAffinity, NoArguments, Noop, VirtualKubelet},
};

type Factory =
    Box<dyn Fn(Value) -> Result<Box<dyn UnitPlugin>, serde_path_to_error::Error<serde_json::Error>>>;

/// Maps names to factories of unit plugins.
pub struct Registry {
    factories: Vec<(Name, Factory)>,
}

impl Registry {
    /// The in-tree plugins, in their default order.
    pub fn in_tree() -> Self {
        let factories = vec![
            ("DaemonSet".into(), factory(|_: NoArguments| DaemonSet)),
            ("VirtualKubelet".into(), factory(|plugin: VirtualKubelet| plugin)),
            ("JobLevelAffinity".into(), factory(JobLevelAffinity::new)),
            ("Noop".into(), factory(|_: NoArguments| Noop)),
        ];
        Self { factories }
    }

    /// Adds a plugin, made from arguments of type `A`.
    pub fn register<A: DeserializeOwned, P: UnitPlugin + 'static>(
        &mut self,
        name: &str,
        make: impl Fn(A) -> P + 'static,
    ) -> Result<(), RegistryError> {
        if self.names().any(|known| known == name) {
            return Err(RegistryError::Repeated(name.into()));
        }
        self.factories.push((name.into(), factory(make)));
        Ok(())
    }

    /// Makes the plugin called `name` and appends it to `plugins`. Null arguments are an empty object.
    pub fn enable(&self, plugins: &mut Plugins, name: &str, arguments: Value) -> Result<(), RegistryError> {
        let Some((name, factory)) = self.factories.iter().find(|(known, _)| known == name) else {
            let known = self.names().collect::<Vec<_>>().join(", ");
            return Err(RegistryError::Unknown { name: name.into(), known });
        };
        let arguments = if arguments.is_null() { Value::Object(Default::default()) } else { arguments };
        let plugin = factory(arguments)
            .map_err(|error| RegistryError::BadArguments(name.clone(), error.into_inner()))?;
        plugins.push(name, Some(plugin))
    }

    /// Where in `arguments` the plugin called `name` finds an error, if it finds one.
    pub fn path_to_bad_argument(&self, name: &str, arguments: Value) -> Option<serde_path_to_error::Path> {
        let (_, factory) = self.factories.iter().find(|(known, _)| known == name)?;
        Some(factory(arguments).err()?.path().clone())
    }

    /// Every registered plugin, in the order of registration, without arguments.
    pub fn enable_all(&self) -> Result<Plugins, RegistryError> {
        let mut plugins = Plugins::default();
        for name in self.names() {
            self.enable(&mut plugins, name, Value::Null)?;
        }
        Ok(plugins)
    }

    /// The registered names, in the order of registration.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.factories.iter().map(|(name, _)| name.as_str())
    }
}

fn factory<A: DeserializeOwned, P: UnitPlugin + 'static>(make: impl Fn(A) -> P + 'static) -> Factory {
    Box::new(move |arguments| Ok(Box::new(make(serde_path_to_error::deserialize(arguments)?))))
}

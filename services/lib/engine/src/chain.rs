//! The unit plugins in use, in order.

use ullage_model::{Cluster, Name, Unit, Wait};

use crate::{Advice, Domain, Refusal, RegistryError, UnitPlugin, advice::Advised, explain};

/// Each plugin multiplies the domains of those before it.
const MAX_DOMAINS: usize = 1 << 18;

/// The plugins in use, in order.
#[derive(Default)]
pub struct Plugins(Vec<Link>);

struct Link {
    name: Name,
    plugin: Option<Box<dyn UnitPlugin>>,
    /// `plugin` is built anew for each unit, from its [`Advice`].
    is_advised: bool,
}

impl Plugins {
    /// Appends a plugin that runs elsewhere. Its answer comes with each unit, as [`Advice`].
    pub fn push_advised(&mut self, name: &str) -> Result<(), RegistryError> {
        self.push(name, None)
    }

    pub(crate) fn push(
        &mut self,
        name: &str,
        plugin: Option<Box<dyn UnitPlugin>>,
    ) -> Result<(), RegistryError> {
        if self.0.iter().any(|link| link.name == name) {
            return Err(RegistryError::Repeated(name.into()));
        }
        self.0.push(Link { name: name.into(), is_advised: plugin.is_none(), plugin });
        Ok(())
    }

    /// The domains to try for `unit`, in order. Each has at least one node.
    pub fn domains(
        &mut self,
        unit: &Unit,
        advice: Vec<Advice>,
        cluster: &Cluster,
    ) -> Result<Vec<Domain>, Wait> {
        let mut advice = advice.into_iter();
        for link in self.0.iter_mut().filter(|link| link.is_advised) {
            link.plugin = advice.next().map(|advice| Box::new(Advised::new(advice, cluster)) as _);
        }
        let mut located = Domain::default();
        for (name, plugin) in self.enabled() {
            located = plugin.locate(unit, cluster, located).map_err(|it| explain::refusal(unit, name, it))?;
            if located.is_empty() {
                return Err(no_nodes_left(unit, name));
            }
        }
        let mut domains = vec![located];
        for (name, plugin) in self.enabled() {
            domains = split(plugin, domains, unit, cluster).map_err(|it| explain::refusal(unit, name, it))?;
            domains.retain(|domain| !domain.is_empty());
            if domains.is_empty() {
                return Err(no_nodes_left(unit, name));
            }
        }
        Ok(domains)
    }

    fn enabled(&mut self) -> impl Iterator<Item = (&Name, &mut (dyn UnitPlugin + 'static))> {
        self.0.iter_mut().filter_map(|link| Some((&link.name, link.plugin.as_deref_mut()?)))
    }
}

fn no_nodes_left(unit: &Unit, plugin: &str) -> Wait {
    explain::refusal(unit, plugin, Refusal::NoFit(format!("the unit plugin {plugin} left no nodes to try")))
}

/// Has the plugin group each domain. A domain in which it finds no fit is dropped, unless that leaves none.
fn split(
    plugin: &mut dyn UnitPlugin,
    domains: Vec<Domain>,
    unit: &Unit,
    cluster: &Cluster,
) -> Result<Vec<Domain>, Refusal> {
    let mut parts = Vec::new();
    let mut no_fit = None;
    for domain in domains {
        match plugin.group(unit, cluster, domain) {
            Ok(more) if parts.is_empty() => parts = more,
            Ok(more) => parts.extend(more.into_iter().filter(|part| !part.is_empty())),
            Err(refusal @ Refusal::NoFit(_)) => no_fit = Some(refusal),
            Err(refusal) => return Err(refusal),
        }
        if parts.len() > MAX_DOMAINS {
            return Err(Refusal::Refused(format!("it makes more than {MAX_DOMAINS} domains")));
        }
    }
    match no_fit {
        Some(refusal) if parts.is_empty() => Err(refusal),
        _ => Ok(parts),
    }
}

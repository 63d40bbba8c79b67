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
    /// Its plugin is made for each unit, from advice.
    is_advised: bool,
}

impl Plugins {
    /// Appends a plugin that runs elsewhere. What it says comes with each unit, as [`Advice`].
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

    /// The domains to try for `unit`, in order. None is empty.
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
        let mut domains = vec![Domain::default()];
        for is_grouping in [false, true] {
            for Link { name, plugin, .. } in &mut self.0 {
                let Some(plugin) = plugin else { continue };
                let refused = |refusal| explain::refusal(unit, name, refusal);
                if is_grouping {
                    domains = split(plugin.as_mut(), domains, unit, cluster).map_err(refused)?;
                } else {
                    domains[0] =
                        plugin.locate(unit, cluster, std::mem::take(&mut domains[0])).map_err(refused)?;
                }
                domains.retain(|domain| !domain.is_empty());
                if domains.is_empty() {
                    return Err(refused(Refusal::NoFit(format!(
                        "the unit plugin {name} left no nodes to try"
                    ))));
                }
            }
        }
        Ok(domains)
    }
}

/// A domain that has no nodes for the plugin is dropped, as long as another has.
fn split(
    plugin: &mut dyn UnitPlugin,
    domains: Vec<Domain>,
    unit: &Unit,
    cluster: &Cluster,
) -> Result<Vec<Domain>, Refusal> {
    let (mut parts, mut no_fit) = (Vec::new(), None);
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
    no_fit.filter(|_| parts.is_empty()).map_or(Ok(parts), Err)
}

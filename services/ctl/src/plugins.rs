//! `ullage plugins`: what one node's reporter receives from its plugins, and what it writes.

use std::{fmt, path::PathBuf};

use anyhow::{Result, anyhow};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use ullage_mesh::{Addr, Mesh, Role, causes, clip};
use ullage_proto::reporter::{
    Conflict, ListPluginsRequest, ListPluginsResponse, Plugin, PluginOrigin, PluginState,
    reporter_service_client::ReporterServiceClient,
};

use crate::output::Output;

/// The flags of `ullage plugins`.
#[derive(Clone, Debug, clap::Args)]
pub struct PluginsArgs {
    /// The address that the reporter has as --listen
    #[arg(
        long,
        env = "ULLAGE_REPORTER",
        value_name = "ADDR",
        default_value = "unix:/run/ullage/reporter.sock"
    )]
    reporter: Addr,
    /// Use mutual TLS over TCP, with ca.crt, tls.crt and tls.key from this directory
    #[arg(long, env = "ULLAGE_TLS_DIR", value_name = "DIR")]
    tls_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: PluginsArgs) -> Result<()> {
    let channel = Mesh::for_calls(args.tls_dir.as_deref())?.channel(&args.reporter, Role::Reporter)?;
    let list =
        ReporterServiceClient::new(channel).list_plugins(ListPluginsRequest {}).await.map_err(|status| {
            anyhow!(
                "cannot ask the reporter at {} (see --reporter): {}",
                args.reporter,
                clip(&causes(&status))
            )
        })?;
    args.output.print(&Listing(list.into_inner()))
}

struct Listing(ListPluginsResponse);

impl Serialize for Listing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let plugins = self.0.plugins.iter().map(|it| {
            let (origin, state, _) = columns(it);
            let age = it.age.map(|age| age.seconds);
            let refusals = Value::from_iter(
                it.refusals.iter().map(|it| json!({"field": it.field, "reason": it.reason})),
            );
            json!({
                "name": it.name, "origin": origin, "state": state, "ageSeconds": age,
                "fields": it.fields, "refusals": refusals, "error": it.error,
            })
        });
        let targets = self.0.targets.iter().map(|it| {
            let conflicts = it
                .conflicts
                .iter()
                .map(|it| json!({"path": it.path, "winner": it.winner, "loser": it.loser}));
            json!({"kind": it.kind, "error": it.error, "conflicts": Value::from_iter(conflicts)})
        });
        json!({"plugins": Value::from_iter(plugins), "targets": Value::from_iter(targets)})
            .serialize(serializer)
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(list) = self;
        let width = list.plugins.iter().map(|plugin| plugin.name.len()).fold("PLUGIN".len(), usize::max);
        writeln!(f, "{:width$}  ORIGIN      STATE    AGE", "PLUGIN")?;
        for plugin in &list.plugins {
            let (origin, state, age) = columns(plugin);
            writeln!(f, "{:width$}  {origin:10}  {state:7}  {age}", clip(&plugin.name))?;
            for field in &plugin.fields {
                writeln!(f, "  field     {}", clip(field))?;
            }
            for refusal in &plugin.refusals {
                let field = if refusal.field.is_empty() { "everything" } else { &refusal.field };
                writeln!(f, "  refused   {}: {}", clip(field), clip(&refusal.reason))?;
            }
            if !plugin.error.is_empty() {
                writeln!(f, "  error     {}", clip(&plugin.error))?;
            }
        }
        writeln!(f)?;
        for target in &list.targets {
            match target.error.as_str() {
                "" => writeln!(f, "{}: up to date", clip(&target.kind))?,
                error => writeln!(f, "{}: not written: {}", clip(&target.kind), clip(error))?,
            }
            for Conflict { path, winner, loser } in &target.conflicts {
                writeln!(f, "  conflict  {}: {} overrules {}", clip(path), clip(winner), clip(loser))?;
            }
        }
        Ok(())
    }
}

fn columns(plugin: &Plugin) -> (&str, &str, String) {
    let origin = match plugin.origin() {
        PluginOrigin::Socket => "socket",
        PluginOrigin::BuiltIn => "built-in",
        PluginOrigin::Push => "push",
        PluginOrigin::Unspecified => "checkpoint",
    };
    let state = match plugin.state() {
        PluginState::Live => "live",
        PluginState::Failing => "failing",
        PluginState::Gone => "gone",
        PluginState::Unspecified => "unknown",
    };
    (origin, state, plugin.age.map_or("-".into(), |age| format!("{}s", age.seconds)))
}

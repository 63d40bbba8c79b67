//! `ullage plugins`: what one node's reporter is hearing and writing.

use std::{fmt::Write, path::PathBuf};

use anyhow::{Result, anyhow};
use ullage_mesh::{Addr, Mesh, Role, causes, clip};
use ullage_proto::reporter::{
    Conflict, ListPluginsRequest, ListPluginsResponse, Plugin, PluginOrigin, PluginState,
    reporter_service_client::ReporterServiceClient,
};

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
    say!("{}", render(list.get_ref())?.trim_end());
    Ok(())
}

fn render(list: &ListPluginsResponse) -> Result<String> {
    let width = list.plugins.iter().map(|plugin| plugin.name.len()).fold("PLUGIN".len(), usize::max);
    let mut text = format!("{:width$}  ORIGIN      STATE    AGE\n", "PLUGIN");
    for plugin in &list.plugins {
        let (origin, state, age) = columns(plugin);
        writeln!(text, "{:width$}  {origin:10}  {state:7}  {age}", clip(&plugin.name))?;
        for field in &plugin.fields {
            writeln!(text, "  field     {}", clip(field))?;
        }
        for refusal in &plugin.refusals {
            let field = if refusal.field.is_empty() { "everything" } else { &refusal.field };
            writeln!(text, "  refused   {}: {}", clip(field), clip(&refusal.reason))?;
        }
        if !plugin.error.is_empty() {
            writeln!(text, "  error     {}", clip(&plugin.error))?;
        }
    }
    text.push('\n');
    for target in &list.targets {
        match target.error.as_str() {
            "" => writeln!(text, "{}: up to date", clip(&target.kind))?,
            error => writeln!(text, "{}: not written: {}", clip(&target.kind), clip(error))?,
        }
        for Conflict { path, winner, loser } in &target.conflicts {
            writeln!(text, "  conflict  {}: {} overrules {}", clip(path), clip(winner), clip(loser))?;
        }
    }
    Ok(text)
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

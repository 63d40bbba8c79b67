//! Addresses, as the command line spells them.

use std::{fmt, net::SocketAddr, path::PathBuf, str::FromStr};

use http::uri::Authority;

/// `host:port` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addr {
    /// A host and port.
    Tcp(Authority),
    /// A Unix socket.
    Unix(PathBuf),
}

impl Addr {
    /// Whether traffic to this address stays on this machine. `localhost` is the only host name that counts.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Unix(_) => true,
            Self::Tcp(tcp) => {
                tcp.host() == "localhost" || self.socket().is_some_and(|s| s.ip().is_loopback())
            }
        }
    }

    /// Whether this means "every interface", and so is of no use to a client.
    pub fn is_wildcard(&self) -> bool {
        self.socket().is_some_and(|socket| socket.ip().is_unspecified())
    }

    fn socket(&self) -> Option<SocketAddr> {
        let Self::Tcp(authority) = self else { return None };
        authority.as_str().parse().ok()
    }
}

impl FromStr for Addr {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected host:port or unix:PATH";
        if let Some(path) = text.strip_prefix("unix:") {
            // gRPC's other spelling is unix:///absolute/path.
            let path = path.strip_prefix("//").unwrap_or(path);
            return if path.is_empty() { Err(EXPECTED) } else { Ok(Self::Unix(path.into())) };
        }
        let authority: Authority = text.parse().map_err(|_| EXPECTED)?;
        let is_host_and_port =
            authority.port_u16().is_some() && !authority.host().is_empty() && !text.contains('@');
        if is_host_and_port { Ok(Self::Tcp(authority)) } else { Err(EXPECTED) }
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(authority) => authority.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_unix_sockets_are_local() {
        for (text, local) in [
            ("unix:/run/a.sock", true),
            ("unix:relative.sock", true),
            ("127.0.0.2:1", true),
            ("[::1]:1", true),
            ("localhost:1", true),
            ("0.0.0.0:1", false),
            ("localhost.example:1", false),
        ] {
            let addr: Addr = text.parse().unwrap();
            assert_eq!((addr.to_string().as_str(), addr.is_local()), (text, local));
        }
        assert_eq!("unix:///a".parse(), Ok(Addr::Unix("/a".into())));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in
            ["", "unix:", "host", ":80", "host:99999", "http://host:80", "/a.sock", "localhost:1@host:2"]
        {
            assert!(text.parse::<Addr>().is_err(), "{text}");
        }
    }
}

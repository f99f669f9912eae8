//! Where webhooks may go. Anywhere else, a key could make the server knock on doors inside its network.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use url::{Host, Url};

use crate::domain::{Code, Result, ensure};

enum Rule {
    /// Any host all of whose addresses lie in allowed networks.
    Network(IpNet),
    /// This host, at whatever addresses it has, and on this port if one is given.
    Host(Host, Option<u16>),
}

pub struct Allowed(Vec<Rule>);

impl Allowed {
    pub fn new(entries: &[String]) -> Result<Self> {
        let rule = |entry: &String| {
            if let Ok(network) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
                return Ok(Rule::Network(network));
            }
            let split = entry.rsplit_once(':').and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
            let (host, port) = split.unwrap_or((entry, None));
            Host::parse(host).ok().filter(|_| !host.contains('*')).map(|host| Rule::Host(host, port)).ok_or_else(|| {
                Code::InvalidSettings.because(format!(
                    "{entry:?} in webhook_allow is not HOST, HOST:PORT or a network such as 10.0.0.0/8"
                ))
            })
        };
        entries.iter().map(rule).collect::<Result<_>>().map(Self)
    }

    /// The addresses to connect to, which were the ones checked. With none, the host is allowed by name.
    pub async fn check(&self, url: &Url) -> Result<Vec<SocketAddr>> {
        ensure!(
            matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none(),
            InvalidRequest,
            "a webhook's url is http or https, with no user name or password"
        );
        let refused = || {
            Code::AddressNotAllowed
                .because("webhooks may not go to that address; the operator lists those allowed in webhook_allow")
        };
        let (host, port) =
            url.host().map(|host| host.to_owned()).zip(url.port_or_known_default()).ok_or_else(refused)?;
        if self.0.iter().any(|rule| matches!(rule, Rule::Host(allowed, only) if *allowed == host && only.is_none_or(|only| only == port))) {
            return Ok(Vec::new());
        }
        let networks: Vec<_> = self
            .0
            .iter()
            .filter_map(|rule| if let Rule::Network(network) = rule { Some(network) } else { None })
            .collect();
        let addresses: Vec<SocketAddr> = match host {
            Host::Ipv4(address) => vec![(address, port).into()],
            Host::Ipv6(address) => vec![(address, port).into()],
            Host::Domain(_) if networks.is_empty() => Vec::new(),
            Host::Domain(name) => tokio::net::lookup_host((name, port)).await.into_iter().flatten().collect(),
        };
        let inside =
            |address: &SocketAddr| networks.iter().any(|network| network.contains(&address.ip().to_canonical()));
        (!addresses.is_empty() && addresses.iter().all(inside)).then_some(addresses).ok_or_else(refused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_listed_hosts_ports_and_networks_pass_however_an_address_is_spelt() {
        let allowed = Allowed::new(&["127.0.0.1:8000", "127.1.0.0/16"].map(String::from)).unwrap();
        let passes = async |allowed: &Allowed, url: &str| allowed.check(&url.parse().unwrap()).await.is_ok();
        for url in
            ["http://127.0.0.1:8000/hook", "https://127.1.2.3/", "http://[::ffff:127.1.0.1]/", "http://0x7f.1:8000/"]
        {
            assert!(passes(&allowed, url).await, "{url}");
            assert!(!passes(&Allowed::new(&[]).unwrap(), url).await, "{url}");
        }
        for url in [
            "http://127.0.0.1:8001/",
            "http://localhost:8000/",
            "http://2130706434/",
            "http://[::1]:8000/",
            "http://127.1.0.1@127.0.0.2/",
            "ftp://127.1.0.1/",
        ] {
            assert!(!passes(&allowed, url).await, "{url}");
        }
        assert!(Allowed::new(&["http://localhost/".into()]).is_err());
    }
}

//! Settings in, a running service out.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::serve::ListenerExt;
use tokio::{net::TcpListener, runtime::Handle, task::JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    api::{self, App},
    data_dir::Lease,
    domain::{Code, Result},
    jobs::Workers,
    library::Library,
    settings::{Role, Settings},
    store::{Notices, Project, Store, embedded::Cluster, new_key},
};

/// How long requests under way have to end once the server is stopping.
const DRAIN: Duration = Duration::from_secs(5);

/// An upload that nothing has been written to for this long is not still arriving.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub struct Server {
    /// `None` for a worker.
    pub address: Option<SocketAddr>,
    pub key: String,
    pub store: Store,
    project: Project,
    stopping: DropGuard,
    http: Option<JoinHandle<()>>,
    workers: Option<Workers>,
    cluster: Option<Cluster>,
    pub lease: Lease,
}

impl Server {
    pub async fn start(settings: &Settings, lease: Lease) -> Result<Self> {
        Self::launch(settings, lease, false).await
    }

    /// A server for one command. It has a key of its own, since the database may be another server's too.
    pub async fn start_private(settings: &Settings, lease: Lease) -> Result<Self> {
        Self::launch(settings, lease, true).await
    }

    async fn launch(settings: &Settings, lease: Lease, private: bool) -> Result<Self> {
        let folder = lease.folder().path();
        let libraries = settings.libraries()?.into_iter().map(|own| Library::new(own, Handle::current()).map(Arc::new));
        let libraries = libraries.collect::<Result<Vec<_>>>()?;
        let listener = if settings.role == Role::Worker { None } else { Some(bind(settings.listen).await?) };
        let key = if private { new_key() } else { lease.admin_key(settings.api_key.as_deref())? };

        let (database, cluster) = match &settings.database_url {
            // The parser's own message could quote the password.
            Some(url) => (
                url.parse().map_err(|_| {
                    Code::InvalidSettings
                        .because("the database URL is not of the form postgres://USER:PASSWORD@HOST/DATABASE")
                })?,
                None,
            ),
            None => Cluster::start(&folder.join("postgres"), settings.postgres_bin.as_deref())
                .await
                .map(|cluster| (cluster.connect_options(), Some(cluster)))?,
        };
        let store = Store::open(database, &folder.join("blobs")).await?;
        let project = store.default_project().await?;
        // With a database of our own, no other process can be in the middle of an upload.
        project.sweep_uploads(if cluster.is_some() { Duration::ZERO } else { ABANDONED_AFTER }).await?;

        let stopping = CancellationToken::new();
        let (mut address, mut http, mut workers) = (None, None, None);
        let guard = stopping.clone().drop_guard();
        let notices = Notices::start(&store, stopping.clone()).await?;
        if settings.role != Role::Api {
            workers = Some(Workers::start(&store, &libraries, &notices, &stopping).await?);
        }
        if let Some(listener) = listener {
            if private {
                project.lend_key(&key).await?
            } else {
                project.set_admin_key(&key).await?
            }
            let max_upload_bytes = settings.max_upload_mib.saturating_mul(1 << 20);
            let router = api::router(App {
                store: store.clone(),
                library: libraries[0].clone(),
                notices,
                max_upload_bytes,
                scratch: folder.into(),
                stopping: stopping.clone(),
            });
            address = Some(listener.local_addr()?);
            let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
            http = Some(tokio::spawn(async {
                drop(axum::serve(listener, router).with_graceful_shutdown(stopping.cancelled_owned()).await)
            }));
        }
        Ok(Self { address, key, store, project, stopping: guard, http, workers, cluster, lease })
    }

    /// Ends the requests under way, hands running jobs back to the queue, and stops Postgres last.
    pub async fn stop(self) {
        drop(self.stopping);
        if let Some(mut http) = self.http
            && tokio::time::timeout(DRAIN, &mut http).await.is_err()
        {
            http.abort();
        }
        if let Some(workers) = self.workers {
            workers.stopped().await;
        }
        tokio::time::timeout(DRAIN, self.project.take_back_key(&self.key)).await.ok();
        tokio::time::timeout(DRAIN, self.store.pool.close()).await.ok();
        if let Some(cluster) = self.cluster {
            cluster.stop().await;
        }
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.map_err(|error| {
        Code::InvalidSettings
            .because(format!("cannot listen on {address} ({error}); choose another address with --listen"))
    })
}

//! Settings in, a running service out.

use std::{fs::File, net::SocketAddr, sync::Arc, time::Duration};

use axum::{Router, serve::ListenerExt};
use futures::future::OptionFuture;
use tokio::{net::TcpListener, runtime::Handle, task::JoinSet, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    api::{self, App, Limits},
    data_dir::{DataDir, Lease},
    domain::{Code, Result},
    jobs::{Workers, keep_house, webhooks},
    library::Library,
    settings::{Role, Settings, mib},
    store::{Blobs, Notices, Project, Store, embedded::Cluster, new_key},
};

/// How long requests under way have to end once the server is stopping.
const DRAIN: Duration = Duration::from_secs(5);

/// The store, and the private Postgres if this process runs it.
pub struct Storage {
    pub store: Store,
    cluster: Option<Cluster>,
    /// Through which another process's private Postgres is reached.
    _socket_folder: Option<File>,
}

impl Storage {
    /// Without the folder's `lease`, a private Postgres must be running already.
    pub async fn open(settings: &Settings, folder: &DataDir, lease: Option<&Lease>) -> Result<Self> {
        let (private, mut cluster, mut socket_folder) = (folder.path().join("postgres"), None, None);
        let database = match (&settings.database_url, lease) {
            // The parser's own message could quote the password.
            (Some(url), _) => url.parse().map_err(|_| {
                Code::InvalidSettings
                    .because("the database URL is not of the form postgres://USER:PASSWORD@HOST/DATABASE")
            })?,
            (None, Some(_)) => {
                cluster.insert(Cluster::start(&private, settings.postgres_bin.as_deref()).await?).connect_options()
            }
            (None, None) => Cluster::reach(&private, socket_folder.insert(File::open(&private)?)),
        };
        let blobs = Blobs::open(settings.storage_url.as_deref(), folder.path(), mib(settings.cache_mib))?;
        Ok(Self { store: Store::connect(database, blobs).await?, cluster, _socket_folder: socket_folder })
    }

    pub async fn close(self) {
        timeout(DRAIN, self.store.pool.close()).await.ok();
        OptionFuture::from(self.cluster.map(Cluster::stop)).await;
    }
}

pub struct Server {
    /// `None` for a worker.
    pub address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub key: String,
    pub store: Store,
    project: Project,
    stopping: DropGuard,
    tasks: JoinSet<()>,
    workers: Option<Workers>,
    storage: Storage,
    pub lease: Lease,
}

impl Server {
    pub async fn start(settings: &Settings, lease: Lease) -> Result<Self> {
        Self::launch(settings, lease, false).await
    }

    /// A server for one command. The database may be other servers' too, so it has a key of its own, runs only its
    /// own jobs, and leaves webhooks and cleaning to them.
    pub async fn start_private(settings: &Settings, lease: Lease) -> Result<Self> {
        Self::launch(settings, lease, true).await
    }

    async fn launch(settings: &Settings, lease: Lease, private: bool) -> Result<Self> {
        let libraries = settings.libraries()?.into_iter().map(|own| Library::new(own, Handle::current()).map(Arc::new));
        let (libraries, retention) = (libraries.collect::<Result<Vec<_>>>()?, settings.retention()?);
        let (allowed, cors) =
            (Arc::new(webhooks::Allowed::new(&settings.webhook_allow)?), api::cors(&settings.cors_origins)?);
        let listener = bind(Some(settings.listen).filter(|_| settings.role != Role::Worker), "--listen").await?;
        let metrics_listener = bind(settings.metrics_listen.filter(|_| !private), "--metrics-listen").await?;
        let key =
            if private || listener.is_none() { new_key() } else { lease.admin_key(settings.api_key.as_deref())? };

        let storage = Storage::open(settings, lease.folder(), Some(&lease)).await?;
        let store = storage.store.clone();
        store.migrate().await?;
        store.blobs.cache.clear_partials();
        let project = store.default_project().await?;
        if storage.cluster.is_some() {
            store.delete_litter(true).await.ok();
        } else {
            project.check_storage().await?;
        }

        let (stopping, mut tasks) = (CancellationToken::new(), JoinSet::new());
        let (guard, notices) = (stopping.clone().drop_guard(), Notices::start(&store, stopping.clone()).await?);
        let mut in_background = |work: futures::future::BoxFuture<'static, ()>| {
            tasks.spawn(futures::FutureExt::map(stopping.clone().run_until_cancelled_owned(work), drop));
        };
        in_background(Box::pin(api::record_metrics()));
        if !private || storage.cluster.is_some() {
            in_background(Box::pin(keep_house(store.clone(), retention)));
        }
        if listener.is_some() && private {
            project.lend_key(&key).await?;
        } else if listener.is_some() {
            project.set_admin_key(&key).await?;
            in_background(Box::pin(webhooks::deliver(store.clone(), allowed.clone(), notices.clone())));
        }
        let own_worker = private.then(uuid::Uuid::now_v7);
        let workers =
            (settings.role != Role::Api).then(|| Workers::start(&store, &libraries, &notices, &stopping, own_worker));
        let workers = OptionFuture::from(workers).await.transpose()?;

        let app = App {
            store: store.clone(),
            library: libraries[0].clone(),
            notices,
            limits: Arc::new(Limits::new(settings.limits())),
            webhooks: allowed,
            own_worker,
            scratch: lease.folder().path().into(),
            stopping: stopping.clone(),
        };
        let mut serve = |listener: Option<TcpListener>, router: &dyn Fn(App) -> Router| {
            let (address, listener) = listener.and_then(|listener| Some((listener.local_addr().ok()?, listener)))?;
            let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
            let serving =
                axum::serve(listener, router(app.clone())).with_graceful_shutdown(stopping.clone().cancelled_owned());
            tasks.spawn(async { drop(serving.await) });
            Some(address)
        };
        let (address, metrics_address) =
            (serve(listener, &|app| api::router(app, cors.clone())), serve(metrics_listener, &api::open_router));
        Ok(Self { address, metrics_address, key, store, project, stopping: guard, tasks, workers, storage, lease })
    }

    /// Ends the requests under way, hands running jobs back to the queue, and stops Postgres last.
    pub async fn stop(self) {
        drop(self.stopping);
        timeout(DRAIN, self.tasks.join_all()).await.ok();
        OptionFuture::from(self.workers.map(Workers::stopped)).await;
        timeout(DRAIN, self.project.take_back_key(&self.key)).await.ok();
        self.storage.close().await;
    }
}

async fn bind(address: Option<SocketAddr>, flag: &str) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    TcpListener::bind(address).await.map(Some).map_err(|error| {
        Code::InvalidSettings
            .because(format!("cannot listen on {address} ({error}); choose another address with {flag}"))
    })
}

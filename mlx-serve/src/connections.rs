//! Accepts connections and bounds how long a client can hold one, which `axum::serve` does not.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;

/// Connections beyond those that have a reply coming. Each may hold a body in memory.
const SPARE_CONNECTIONS: usize = 512;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The time for a last response to reach its client.
const LINGER: Duration = Duration::from_secs(1);

/// The two stages of a shutdown.
#[derive(Clone, Debug, Default)]
pub struct Stages {
    /// No new request is taken.
    pub draining: CancellationToken,
    /// Unfinished replies end with an error.
    pub expired: CancellationToken,
}

pub struct Connections {
    pub max_replies: usize,
    pub client_timeout: Duration,
    pub shutdown_timeout: Duration,
    pub stages: Stages,
}

impl Connections {
    /// Returns when a shutdown is complete.
    pub async fn serve(self, mut listener: TcpListener, router: Router) {
        let mut open = JoinSet::new();
        let draining = &self.stages.draining;
        loop {
            let has_room = open.len() < self.max_replies + SPARE_CONNECTIONS;
            tokio::select! {
                () = draining.cancelled() => break,
                Some(_) = open.join_next() => {}
                // This `accept` waits and tries again after an error, such as too many open files.
                (stream, _) = Listener::accept(&mut listener), if has_room => {
                    let patience = self.client_timeout;
                    open.spawn(converse(stream, router.clone(), patience, draining.clone()));
                }
            }
        }
        drop(listener);
        let mut closed = pin!(async { while open.join_next().await.is_some() {} });
        if timeout(self.shutdown_timeout, &mut closed).await.is_err() {
            self.stages.expired.cancel();
            let _ = timeout(LINGER, closed).await;
        }
    }
}

/// Serves one connection. Its errors concern only its client, who has gone.
async fn converse(
    mut stream: TcpStream,
    router: Router,
    patience: Duration,
    draining: CancellationToken,
) {
    // Otherwise a token would wait for the acknowledgement of the one before.
    let _ = stream.set_nodelay(true);
    {
        let mut timed = TimeoutStream::new(&mut stream);
        timed.set_write_timeout(Some(patience));
        let (router, has_begun) = (TowerToHyperService::new(router), AtomicBool::new(false));
        let service = service_fn(|request| {
            has_begun.store(true, Relaxed);
            router.call(request)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_header_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(Box::pin(timed)), service);
        let mut connection = pin!(connection);
        if draining.run_until_cancelled(connection.as_mut()).await.is_none() {
            // hyper would wait for the rest of a first request's headers.
            if has_begun.load(Relaxed) {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
            return;
        }
    }
    // Closing with input unread resets the connection, and a client that is still sending a
    // refused body would lose the response.
    let _ = timeout(LINGER, io::copy(&mut stream, &mut io::sink())).await;
}

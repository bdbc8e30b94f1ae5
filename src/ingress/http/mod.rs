//! Serving HTTP on a connection, in whichever version the client speaks.

mod progress;
mod route;
mod v1;
mod v2;
mod wire;

use std::sync::Arc;

use tokio::time::timeout;

use super::state::ListenerState;
use crate::socket::Socket;
pub use route::Route;
use route::{DRAIN_TICK, IDLE_TICK};

const HTTP2_PREFACE: &[u8] = b"PRI ";

/// Each part is boxed, as it would otherwise take memory for the whole life of the connection.
pub async fn serve(route: Arc<impl Route>, mut socket: Socket) {
    if socket.peeked().len() < HTTP2_PREFACE.len()
        && Box::pin(first_bytes(&route.peer().shared, &mut socket, HTTP2_PREFACE.len()))
            .await
            .is_none()
    {
        Box::pin(socket.close()).await;
    } else if socket.peeked().starts_with(HTTP2_PREFACE) {
        Box::pin(v2::serve(route, socket)).await;
    } else {
        v1::serve(route, socket).await;
    }
}

/// Waits until there are `count` bytes to peek at. `None` if the connection is to be closed.
pub async fn first_bytes(shared: &ListenerState, socket: &mut Socket, count: usize) -> Option<()> {
    let first_bytes = async {
        while socket.peeked().len() < count {
            socket.peek_more().await.ok()?;
        }
        Some(())
    };
    let drained = async {
        shared.stop.triggered().await;
        tokio::time::sleep(2 * DRAIN_TICK).await;
    };
    tokio::select! {
        biased;
        spoke = timeout(IDLE_TICK, first_bytes) => spoke.ok().flatten(),
        () = drained => None,
    }
}

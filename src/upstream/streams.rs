//! Writing a body to an HTTP/2 stream, downstream or upstream.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use h2::SendStream;
use http_body::{Body, Frame};

use super::{Backlogged, BoxError, Flow};

/// Returns `Ok` early if the peer resets the stream. After an error, the caller must reset it.
pub async fn send_body(
    body: impl Body<Data = Bytes, Error = BoxError> + Unpin,
    stream: &mut SendStream<Bytes>,
    flow: &Arc<Flow>,
) -> Result<(), BoxError> {
    let mut body = Backlogged::on_stream(body, flow);
    loop {
        let next = poll_fn(|cx| match Pin::new(&mut body).poll_frame(cx) {
            Poll::Ready(frame) => Poll::Ready(Some(frame)),
            Poll::Pending => stream.poll_reset(cx).map(|_| None),
        });
        let Some(frame) = next.await else { return Ok(()) };
        let data = match frame.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(other)) => match other.into_trailers() {
                Ok(trailers) => return Ok(stream.send_trailers(trailers)?),
                Err(_) => continue,
            },
            None => return Ok(stream.send_data(Bytes::new(), true)?),
        };
        let last = body.is_end_stream();
        if data.is_empty() {
            // Peers take a run of empty frames for a flood.
            if last {
                return Ok(stream.send_data(data, true)?);
            }
            continue;
        }
        // Only one byte is reserved, as more would take capacity from the other streams.
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            if !matches!(poll_fn(|cx| stream.poll_capacity(cx)).await, Some(Ok(_))) {
                return Ok(());
            }
        }
        if stream.send_data(data, last).is_err() || last {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use futures_util::{StreamExt, stream};
    use http_body_util::StreamBody;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn small_chunks_do_not_pile_up_for_a_peer_that_has_stopped_reading() {
        const CHUNKS: usize = 10_000;
        let (near, far) = tokio::io::duplex(256);
        let (mut sender, connection) = h2::client::handshake(near).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::put("https://a.test/").body(()).unwrap();
        let (_response, mut stream) = sender.send_request(request, false).unwrap();
        let flow = Flow::to_server(1 << 16);
        let taken = AtomicUsize::new(0);
        let chunks = stream::repeat_with(|| {
            taken.fetch_add(1, Relaxed);
            Ok(Frame::data(Bytes::from_static(b"a")))
        });
        let mut body = StreamBody::new(chunks.take(CHUNKS));
        let read_later = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            // About 1,700 have been encoded into h2's write buffer.
            assert!(taken.load(Relaxed) < 2000, "{taken:?}");
            let mut builder = h2::server::Builder::new();
            let server = builder.data_frame_budget(256 * CHUNKS).handshake::<_, Bytes>(far);
            let mut server = server.await.unwrap();
            let (request, _respond) = server.accept().await.unwrap().unwrap();
            tokio::spawn(async move { server.accept().await });
            let (mut body, mut length) = (flow.reader(request.into_body()), 0);
            while let Some(frame) = poll_fn(|cx| body.poll_frame(cx)).await {
                length += frame.unwrap().data_ref().unwrap().len();
            }
            assert_eq!(length, CHUNKS);
        };
        tokio::join!(send_body(&mut body, &mut stream, &flow), read_later).0.unwrap();
    }
}

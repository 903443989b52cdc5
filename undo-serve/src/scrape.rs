//! Answering Prometheus over HTTP.
//!
//! The exporter's own listener takes any number of connections, and anyone who can reach the port could use up the
//! descriptors that undo needs. Here a few threads serve one connection each, and the rest wait in the kernel's queue.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::PrometheusHandle;

const THREADS: usize = 4;
/// How long a client has for its request, and then for the answer.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST: usize = 16 << 10;

pub(crate) fn serve(listener: TcpListener, metrics: &PrometheusHandle) -> io::Result<()> {
    let listener = Arc::new(listener);
    for _ in 0..THREADS {
        let (listener, metrics) = (listener.clone(), metrics.clone());
        std::thread::Builder::new().name("undo-metrics".into()).spawn(move || {
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| answer(stream, &metrics)) {
                    tracing::debug!(%error, "a request for metrics failed");
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
    }
    Ok(())
}

fn answer(mut stream: TcpStream, metrics: &PrometheusHandle) -> io::Result<()> {
    let (began, mut request, mut part) = (Instant::now(), Vec::new(), [0; 2048]);
    // An empty line ends the request.
    while !request.split_inclusive(|&byte| byte == b'\n').any(|line| matches!(line, b"\r\n" | b"\n")) {
        // Once the time is up the timeout is zero, which `set_read_timeout` refuses. That ends the request.
        stream.set_read_timeout(Some(PATIENCE.saturating_sub(began.elapsed())))?;
        match stream.read(&mut part)? {
            len if len == 0 || request.len() > MAX_REQUEST => return Err(io::ErrorKind::InvalidData.into()),
            len => request.extend(&part[..len]),
        }
    }
    let mut words = request.split(|&byte| byte == b' ');
    let (method, target) = (words.next(), words.next());
    let body = if target == Some(b"/health") { "OK".into() } else { metrics.render() };
    let (len, body) = (body.len(), if method == Some(b"HEAD") { "" } else { &body });
    let headers = format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {len}\r\nConnection: close");
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").as_bytes())
}

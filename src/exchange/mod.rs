//! What happens to a request between a listener and its upstream. Start at [`handle`].

mod admission;
mod approval;
mod authorize;
mod body;
mod counter;
mod credentials;
mod decode;
mod download;
mod grants;
mod headers;
mod inspect;
mod issuer;
mod mcp;
mod messages;
mod metering;
mod overrides;
pub mod presign;
mod record;
mod refusal;
mod request;
mod response;
mod state;
pub mod tunnel;
mod websocket;

pub use admission::Admission;
pub use authorize::Permit;
pub use body::too_large;
pub use credentials::BEARER;
pub use decode::Decoder;
pub use headers::{content_length, lists, normalize_request, normalize_response};
pub use inspect::parse;
pub use record::{RecordSubject, RequestRecord};
pub use refusal::{Declined, Refused, no_service};
pub use request::{Destination, handle, reject};
pub use response::{DownstreamBody, Upgrade};
pub use state::ProxyState;

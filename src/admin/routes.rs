//! Every call of the API, and who may make it. The router and the OpenAPI document come from here.

use std::sync::Arc;

use axum::routing::{MethodFilter, MethodRouter, on};
use http::Method;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, PathItem, RefOr};

use super::permission::Permission;
use super::{
    Admin, approvals, audit, credentials, events, grants, history, node, pools, prices, sessions,
    tokens, usage, watchers,
};
use super::{captures, decisions, logins, refused};

pub struct Route {
    pub permission: Permission,
    /// Describes this call alone. Its method and path are those that the handler states.
    pub document: OpenApi,
    pub handler: fn(MethodFilter) -> MethodRouter<Arc<Admin>>,
}

macro_rules! routes {
    ($($module:ident::$handler:ident => $permission:ident,)*) => {
        pub fn all() -> Vec<Route> {
            vec![$({
                #[derive(utoipa::OpenApi)]
                #[openapi(paths($module::$handler))]
                struct Call;
                Route {
                    permission: Permission::$permission,
                    document: <Call as utoipa::OpenApi>::openapi(),
                    handler: |method| on(method, $module::$handler),
                }
            }),*]
        }
    };
}

routes! {
    credentials::create => Manage,
    credentials::show => Manage,
    credentials::rotate => Manage,
    sessions::list => Read,
    sessions::show => Read,
    sessions::update => Manage,
    sessions::keepalive => Manage,
    sessions::end => Manage,
    sessions::end_all => Manage,
    captures::har => ReadCaptures,
    captures::conversation => ReadCaptures,
    watchers::put => ManagePools,

    grants::create => Manage,
    grants::list => Read,
    grants::revoke => Manage,

    approvals::list => Read,
    approvals::show => Read,
    approvals::decide => Approve,

    pools::list => Read,
    pools::show => Read,
    pools::put => ManagePools,
    pools::delete => ManagePools,

    usage::ledger => Read,
    usage::report => Read,
    prices::show => ReadNode,
    audit::follow => Read,
    decisions::list => Read,
    events::list => Read,

    refused::list => Read,
    node::status => ReadNode,
    history::samples => ReadNode,
    node::secrets => ManageNode,
    node::reload => ManageNode,

    logins::list => ReadNode,
    logins::put => ManagePools,
    logins::delete => ManagePools,

    tokens::create => ManageTokens,
    tokens::list => ManageTokens,
    tokens::revoke => ManageTokens,
    tokens::whoami => Read,
}

impl Route {
    pub fn query_names(&mut self) -> Vec<String> {
        let parameters = self.operation().2.parameters.iter().flatten();
        let names = parameters.filter_map(|parameter| match parameter {
            RefOr::T(it) if it.parameter_in == ParameterIn::Query => Some(it.name.clone()),
            _ => None,
        });
        names.collect()
    }

    pub fn operation(&mut self) -> (&str, Method, &mut Operation) {
        let calls = self.document.paths.paths.iter_mut().flat_map(|(path, item)| {
            let PathItem { get, put, post, patch, delete, .. } = item;
            let methods = [Method::GET, Method::PUT, Method::POST, Method::PATCH, Method::DELETE];
            (methods.into_iter().zip([get, put, post, patch, delete]))
                .filter_map(|(method, call)| Some((path.as_str(), method, call.as_mut()?)))
        });
        calls.last().expect("a handler states its method and path")
    }
}

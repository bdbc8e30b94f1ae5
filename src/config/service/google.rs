//! Holding a Google service to its `project` and its `region`s.

use crate::config::auth::word;
use crate::config::value::{Table, Value};
use crate::domain::{GoogleProject, Invalid, Origin};
use crate::policy::{Endpoint, Operation, Site};

pub fn project(table: &Table<'_>) -> Option<GoogleProject> {
    let mut regions = table.list("region", word);
    match table.get("region") {
        None => regions.push(GoogleProject::GLOBAL.into()),
        Some(list) if list.items().is_empty() => return list.error("name at least one region"),
        Some(list) => {
            regions.first()?;
            regions.iter().try_for_each(|it| list.accept(site(it)).map(drop))?;
        }
    }
    Some(GoogleProject { id: id(table.need("project")?)?, regions })
}

/// Older projects have a domain in front, as in `example.com:shop`.
fn id(value: Value<'_>) -> Option<String> {
    let id = value.text_or_number()?;
    let is_plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-.:".contains(&b);
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    if id.bytes().all(is_plain) && id.starts_with(is_edge) && id.ends_with(is_edge) {
        return Some(id.to_owned());
    }
    value.expected("a project's id or number, such as \"acme-prod\"")
}

pub fn site(region: &str) -> Result<Site, Invalid> {
    Ok(super::site_of(&Origin::new(GoogleProject::vertex_host(region)?, true)))
}

/// Fills the segments `{project}` and `{region}`. A request that names a region is repeated for
/// each, and held to that region's host if it is among `sites`.
pub fn pin(
    operation: &mut Operation,
    project: &GoogleProject,
    sites: &[Site],
) -> Result<(), Invalid> {
    let mut endpoints = Vec::new();
    for endpoint in &operation.endpoints {
        let is_regional = endpoint.pattern().split('/').any(|segment| segment == "{region}");
        for region in project.regions.iter().take(if is_regional { usize::MAX } else { 1 }) {
            let segments = endpoint.pattern().split('/').map(|segment| match segment {
                "{project}" => project.id.as_str(),
                "{region}" => region.as_str(),
                other => other,
            });
            let filled = Vec::from_iter(segments).join("/");
            let is_served =
                |own: &Site| is_regional && sites.iter().any(|it| it.host.overlaps(&own.host));
            endpoints.push(Endpoint {
                methods: endpoint.methods,
                site: endpoint.site.clone().or(Some(site(region)?).filter(is_served)),
                path: endpoint.path.as_ref().map(|_| filled.parse()).transpose()?,
            });
        }
    }
    operation.endpoints = endpoints;
    Ok(())
}

//! Downloads one file, continuing from what an earlier attempt left.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use mlx_rs::Result;

use super::Download;
use super::http::{Client, Response, header, quoted, transport_failure};
use super::integrity::Expected;
use super::retry::{Failure, Retry};
use crate::error::{error, in_file};

pub(super) struct Transfer<'a> {
    pub client: &'a Client,
    pub route: &'a str,
    /// The file's name in its repository.
    pub file: &'a str,
    pub expected: &'a Expected,
    pub progress: &'a mut dyn FnMut(Download<'_>),
}

impl Transfer<'_> {
    /// Leaves the whole file at `partial`, checked and flushed. The caller holds its lock.
    pub fn complete(&mut self, partial: &Path) -> Result<()> {
        let output = File::options().create(true).append(true).open(partial);
        let mut output = output.map_err(in_file(partial))?;
        let length = |output: &File| output.metadata().map(|m| m.len()).map_err(in_file(partial));
        let (client, mut was_wrong) = (self.client, false);
        client.with_retries(|| {
            let held = length(&output)?;
            if self.expected.size.is_none_or(|size| held < size) {
                self.append(&mut output, partial, held)?;
            }
            let Err(error) = self.expected.check(self.file, partial) else {
                return Ok(output.sync_all().map_err(in_file(partial))?);
            };
            output.set_len(0).map_err(in_file(partial))?;
            // The file may be very large, so it is fetched again only once.
            let retry = if was_wrong { Retry::Never } else { Retry::Resume };
            was_wrong = true;
            Err(retry.on(error.context("the server sent a wrong file twice")))
        })
    }

    fn append(&mut self, output: &mut File, partial: &Path, held: u64) -> Result<(), Failure> {
        let (response, mut done) = self.rest(held)?;
        let stated = response.body().content_length().map(|rest| done.saturating_add(rest));
        let total = self.expected.size.or(stated);
        // Checked first, so that a proxy's page does not replace what has already arrived.
        if let (Some(stated), Some(total)) = (stated, total)
            && stated != total
        {
            let error = error!(Io, "the server or a proxy sent {stated} bytes in place of {total}");
            return Err(Retry::Backoff.on(error));
        }
        if done < held && stated.is_none() && response.body().mime_type() == Some("text/html") {
            return Err(Retry::Backoff.on(error!(Io, "the server or a proxy sent a web page")));
        }
        output.set_len(done).map_err(in_file(partial))?;
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        let Failure { error, retry } = loop {
            (self.progress)(Download {
                file: self.file,
                done,
                total: total.unwrap_or(0).max(done),
            });
            match (body.read(&mut buffer), total) {
                (Ok(0), Some(total)) if done < total => {
                    break Retry::Backoff.on(error!(Io, "only {done} of {total} bytes arrived"));
                }
                (Ok(0), _) => return Ok(()),
                (Ok(count), _) => {
                    output.write_all(&buffer[..count]).map_err(in_file(partial))?;
                    done += count as u64;
                }
                (Err(cause), _) => break transport_failure(cause.into()),
            }
            // The body might never end. The check of the size refuses it.
            if total.is_some_and(|total| done > total) {
                return Ok(());
            }
        };
        Err(if done > held { Retry::Resume } else { retry }.on(error))
    }

    /// The file from `start` on, or else all of it, and where in the file the body begins.
    fn rest(&self, start: u64) -> Result<(Response, u64), Failure> {
        let response = self.client.get(self.route, start)?;
        match response.status().as_u16() {
            206 => {
                let range = header(&response, "content-range").unwrap_or_default();
                if range.starts_with(&format!("bytes {start}-")) {
                    return Ok((response, start));
                }
                Err(error!(Io, "the server sent {} for the bytes from {start}", quoted(range))
                    .into())
            }
            416 if start > 0 => self.rest(0),
            _ => Ok((self.client.successful(response)?, 0)),
        }
    }
}

//! `man`: the man page, with a section for each command.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;

use crate::args::Cli;
use crate::exit;

pub(crate) fn man() -> Result<u8> {
    let (mut command, out) = (Cli::command().disable_help_subcommand(true), &mut io::stdout().lock());
    command.build();
    let page = clap_mangen::Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    for subcommand in command.get_subcommands_mut() {
        let help = subcommand.render_help().to_string().replace('\\', "\\e").replace('-', "\\-");
        writeln!(out, ".SS {}\n.nf\n{}.fi", subcommand.get_name(), help)?;
    }
    page.render_extra_section(out)?;
    Ok(exit::DONE)
}

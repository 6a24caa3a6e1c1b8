commfuse_tool(commfuse-plan CommFuseFrontend)

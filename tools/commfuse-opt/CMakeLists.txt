commfuse_tool(commfuse-opt commfuseOptMain)
